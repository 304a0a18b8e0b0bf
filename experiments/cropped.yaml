# One seed with the random crops of the paper's configs, from which c2prompt_plus then gathers its statistics.
config: configs/overlapping.py
methods: c2prompt_plus, c2prompt, ridge
seeds: 0
fields: {method.prompt_length: 2, method.regulariser: 1000, train.augment: crop}
