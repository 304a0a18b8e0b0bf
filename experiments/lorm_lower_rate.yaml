# lorm on the short benchmark at the rate of its other trial, since the rate that won on validation images diverges.
- {config: configs/overlapping.py, seeds: 0-2, methods: lorm, fields: {method.encoder_learning_rate: 5e-4, train.learning_rate: 0.002, evaluation.task_free: true}}
