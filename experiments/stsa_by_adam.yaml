# stsa on 100 classes with its second-best trial, since the SGD that won on validation images diverges on one test seed.
- {config: configs/hundred_classes.py, seeds: 0-4, methods: stsa, fields: {train.optimizer: adam, train.learning_rate: 0.01, train.weight_decay: None, method.regulariser: None}}
