# RanPAC's heads on a frozen ViT-B/16, federated, on all of CIFAR-100. Its --data is a folder with all 60,000 images.
- config: cifar100_frozen
  methods: ncm, ridge
  seeds: 0
  vary: &skews {scenario.beta: [0.5, 0.1, 0.05]}
  fields: &bfloat16 {runtime.precision: bfloat16}
- {config: cifar100_frozen, methods: linear, seeds: 0-2, vary: *skews, fields: *bfloat16}
# The final head depends only on sums over all images, so one task gives it with one solve in place of ten.
- config: cifar100_frozen
  methods: ridge
  seeds: 0
  vary: *skews
  fields: {runtime.precision: bfloat16, method.random_features: 10000, scenario.phases: 1}
