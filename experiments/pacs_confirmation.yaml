# Images that played no part in tuning lora_lda. Its --data is a folder with all of PACS.
# Each method has the settings that it has in the fair table with new classes.
- {config: pacs_small, seeds: 0-2, methods: lora_lda, fields: {train.learning_rate: 0.003, scenario: &images {max_train_per_class: 20, max_test_per_class: 40}}}
- {config: pacs_small, seeds: 0-2, methods: "c2prompt_plus, ridge, stsa", fields: {scenario: *images}}
- {config: pacs_small, seeds: 0-2, methods: fed_lora, fields: {method.encoder_learning_rate: 0.003, scenario: *images}}
