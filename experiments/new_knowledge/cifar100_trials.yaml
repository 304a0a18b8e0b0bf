# The configs' learning rates, chosen for plain fed_lora on validation images. The other methods take the same.
- config: cifar100_skewed
  methods: fed_lora
  seeds: 100
  fields: &validation {data.validation_share: 0.2, evaluation.test: false}
  vary: {train.learning_rate: [0.001, 0.003], method.encoder_learning_rate: [0.003, 0.01]}
- config: cifar100_drift
  seeds: 100
  fields: *validation
  vary: {train.learning_rate: [0.001, 0.005], method.encoder_learning_rate: [0.01, 0.05, 0.3]}
