# One seed with the paper's kind of backbone, at half its image size.
config: configs/overlapping.py
methods: c2prompt_plus, c2prompt, ridge
seeds: 0
fields: {method.prompt_length: 2, backbone.name: google/vit-base-patch16-224, backbone.image_size: 112}
