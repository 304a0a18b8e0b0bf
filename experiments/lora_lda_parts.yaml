# What each part of lora_lda is worth, on validation images. With the exponent 30, it adapts only in the first phase.
- {config: &classes configs/incremental_validation.py, methods: lora_lda, seeds: 100-102, fields: &rate {train.learning_rate: 0.003}, vary: {method.rate_exponent: [1, 0, 30]}}
- {config: *classes, methods: lora_lda, seeds: 100-102, fields: *rate, vary: {method.correct_drift: [false]}}
