# One seed each, with the settings unchanged: five times the epochs, and the paper's kind of backbone.
- config: configs/overlapping.py
  methods: c2prompt_plus, c2prompt, ridge
  seeds: 0
  fields: {method.prompt_length: 2, method.regulariser: 1000, train.epochs: 10}
- config: configs/overlapping.py
  methods: c2prompt_plus, c2prompt, ridge
  seeds: 0
  fields: {method.prompt_length: 2, backbone.name: google/vit-base-patch16-224, backbone.image_size: 112}
