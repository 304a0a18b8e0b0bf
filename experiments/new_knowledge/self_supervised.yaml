config: cifar100_skewed
methods: ridge, fedema
seeds: 0-2
