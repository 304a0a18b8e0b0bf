# Why Powder is no better than a plain head without the task: its distillation, or too few images?
- {config: cifar100_fcil_small, methods: "linear, powder", seeds: 0-2, fields: &skewed {scenario.beta: 0.05}}
- {config: cifar100_fcil_small, methods: powder, seeds: 0-2, fields: *skewed, vary: {method.distillation_weight: 0}}
- {config: cifar100_fcil_small, methods: "linear, powder", seeds: 0-2, fields: {scenario.beta: 0.05, scenario.max_train_per_class: 40}}
