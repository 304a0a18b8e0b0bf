# The class-incremental target, on test images, with the settings that docs/results.md gives.
config: cifar100_fcil_small
methods: c2prompt_plus, c2prompt, powder, ridge, ncm
seeds: 0-2
fields: {scenario.beta: 0.05, method.prompt_length: 2}
