# Without distillation, each client of fedmd trains alone. So does one of FedProto that has no pull and uses its own head.
- {config: pacs_backbones, methods: fedmd, seeds: 0-2, vary: {method.distillation_epochs: [0, 1]}}
- {config: pacs_backbones, seeds: 0-2}
- {config: pacs_backbones, seeds: 0-2, vary: {method.prototype_weight: 0, method.predicts_by: head}}
