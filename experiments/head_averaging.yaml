# A plain head with the paper's clients, rounds, epochs and batches. The rule fedavg averages it as fed-mammoth does.
config: cifar100_fcil_small
methods: linear
seeds: 0-2
fields: {scenario.clients: 10, scenario.rounds_per_phase: 5, scenario.max_train_per_class: 80, train.epochs: 5, train.batch_size: 16, train.learning_rate: 0.001}
vary: {scenario.beta: [0.5, 0.05], aggregator.rule: [None, fedavg]}
