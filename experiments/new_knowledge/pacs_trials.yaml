# As cifar100_trials.yaml, on the validation images of the three labelled domains.
config: pacs_unseen
seeds: 100
fields: {data.validation_share: 0.2, evaluation.test: false}
vary: {train.learning_rate: [0.001, 0.003], method.encoder_learning_rate: [0.003, 0.01]}
