# Four trials for each method on each yardstick, on validation images. yardstick.py runs them.

- {config: &classes configs/hundred_classes_validation.py, seeds: 100, methods: lora_lda, vary: &ours {train.learning_rate: [0.001, 0.003], method.head_scale: [20, 40]}}
- {config: *classes, seeds: 100, methods: stsa}
- {config: *classes, seeds: 100, methods: stsa, vary: &adapters {train.learning_rate: [0.003, 0.01, 0.03]}, fields: &by_adam {train.optimizer: adam, train.weight_decay: None, method.regulariser: None}}
- {config: *classes, seeds: 100, methods: c2prompt_plus, vary: &solved {train.learning_rate: [0.005, 0.02], method.shrinkage: [0.2, 0.7]}}
- {config: *classes, seeds: 100, methods: hgp, vary: &prefixes {method.prompt_length: [10, 200], train.learning_rate: [0.003, 0.02]}}
- {config: *classes, seeds: 100, methods: lorm, vary: {method.encoder_learning_rate: [2e-4, 1e-3], train.learning_rate: [0.001]}}
- {config: *classes, seeds: 100, methods: lorm, vary: {method.encoder_learning_rate: [2e-5], train.learning_rate: [0.001, 0.005]}}
- {config: *classes, seeds: 100, methods: ridge, vary: &widths {method.random_features: [0, 1250, 2500, 5000]}}

- {config: &tasks configs/thirteen_tasks_validation.py, seeds: 100, methods: lora_lda, vary: *ours}
- {config: *tasks, seeds: 100, methods: c2prompt, vary: {method.prompt_length: [2, 8], train.learning_rate: [0.002, 0.005]}}
- {config: *tasks, seeds: 100, methods: fed_lora, vary: &factors {method.encoder_learning_rate: [2e-4, 1e-3], train.learning_rate: [0.001, 0.005]}}
- {config: *tasks, seeds: 100, methods: c2prompt_plus, vary: *solved}
- {config: *tasks, seeds: 100, methods: stsa}
- {config: *tasks, seeds: 100, methods: stsa, vary: *adapters, fields: *by_adam}
- {config: *tasks, seeds: 100, methods: hgp, vary: *prefixes}
- {config: *tasks, seeds: 100, methods: lorm, vary: *factors}
- {config: *tasks, seeds: 100, methods: ridge, vary: *widths}
