# The other methods on the overlapping target, each at the best of its settings in tuning.yaml.
# c2prompt_released takes c2prompt's.
- config: cifar100_small
  methods: c2prompt_plus, c2prompt_released
  seeds: 0-2
  fields: {evaluation.task_free: false, method.prompt_length: 2}
- config: cifar100_small
  methods: linear, fed_dual, fed_coda, fed_cprompt
  seeds: 0-2
  fields: {evaluation.task_free: false, train.learning_rate: 0.002}
- config: cifar100_small
  methods: fed_l2p
  seeds: 0-2
  fields: {evaluation.task_free: false, train.learning_rate: 0.002, method.prompt_length: 2}
