config: cifar100_novelty
methods: linear, ridge
seeds: 0-2
vary: {evaluation.novelty: [energy, mahalanobis]}
