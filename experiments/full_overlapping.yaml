# The overlapping target, on test images, with the settings that docs/results.md gives.
config: cifar100_small
methods: c2prompt_plus, c2prompt, powder, ridge, ncm
seeds: 0-2
fields: {evaluation.task_free: false, method.prompt_length: 2, method.regulariser: 1000}
