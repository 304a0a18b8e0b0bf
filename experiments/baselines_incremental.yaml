# The other methods on the class-incremental target, with the config's own settings.
config: cifar100_fcil_small
methods: c2prompt_plus, c2prompt_released, fed_l2p, fed_dual, fed_coda, fed_cprompt, linear
seeds: 0-2
fields: {scenario.beta: 0.05}
