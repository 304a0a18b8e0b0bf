# One seed with five times the epochs, since a better head might only save steps.
config: configs/overlapping.py
methods: c2prompt_plus, c2prompt, ridge
seeds: 0
fields: {method.prompt_length: 2, method.regulariser: 1000, train.epochs: 10}
