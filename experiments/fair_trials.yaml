# Two trials for each method, on validation images. fair_table.py runs them, and takes the better to the test seeds.
# A client takes about 12 steps on a task, so every head is trained at a rate that suits so few.

# New classes. The config's rate is 0.005.
- {config: &incremental configs/incremental_validation.py, seeds: 100, methods: "linear, glfc, cfed, fedspace", vary: &heads {train.learning_rate: [0.005, 0.02]}}
- {config: *incremental, seeds: 100, methods: ncm, vary: &distances {method.distance: [euclidean, cosine]}}
- {config: *incremental, seeds: 100, methods: ridge, vary: &ridges {method.regulariser: [None, 1000]}}
- {config: *incremental, seeds: 100, methods: "powder, c2prompt, c2prompt_plus, fed_l2p, fed_dual, fed_coda, fed_cprompt, fedweit", vary: &prompts {train.learning_rate: [0.002, 0.005]}}
- {config: *incremental, seeds: 100, methods: hgp, vary: &prefixes {method.prompt_length: [200, 10]}}
- {config: *incremental, seeds: 100, methods: stsa, vary: &adapted_ridges {method.regulariser: [1e6, None]}}
- {config: *incremental, seeds: 100, methods: "fed_lora, lorm", vary: &factors {method.encoder_learning_rate: [5e-4, 3e-3]}}
- {config: *incremental, seeds: 100, methods: lora_lda, vary: &lora {train.learning_rate: [5e-4, 3e-3]}}
- {config: *incremental, seeds: 100, methods: pilora, vary: &prototypes {train.learning_rate: [0.005, 0.05]}}
- {config: *incremental, seeds: 100, methods: fed_mos, vary: &adapters {method.encoder_learning_rate: [0.05, 0.005]}}
- {config: *incremental, seeds: 100, methods: &whole_model "fedavg, ewc, lwf, fisher_avg, regmean, ccvr, fedproto", vary: &weights {method.encoder_learning_rate: [2e-6, 1e-5]}}
- config: *incremental
  seeds: 100
  methods: target
  vary: *weights
  # TARGET's own 2,400 steps of the generator after each task would take longer than the rest of the table.
  fields: {method.synthesis_rounds: 10, method.generator_steps: 10, method.warmup_rounds: 7, method.student_steps: 10}

# Overlapping tasks. This config leaves each method its published rate, so the sweep sets the head's.
- {config: &overlapping configs/overlapping_validation.py, seeds: 100, methods: "linear, fed_dual, fed_coda, fed_cprompt, cfed, fedspace, fedweit", vary: *prompts}
- {config: *overlapping, seeds: 100, methods: "powder, c2prompt, c2prompt_plus, fed_l2p", vary: *prompts, fields: {method.prompt_length: 2}}
- {config: *overlapping, seeds: 100, methods: glfc, vary: *heads}
- {config: *overlapping, seeds: 100, methods: ncm, vary: *distances}
- {config: *overlapping, seeds: 100, methods: ridge, vary: *ridges}
- {config: *overlapping, seeds: 100, methods: hgp, vary: *prefixes, fields: &head_rate {train.learning_rate: 0.002}}
- {config: *overlapping, seeds: 100, methods: stsa, vary: *adapted_ridges, fields: {train.learning_rate: 0.005}}
- {config: *overlapping, seeds: 100, methods: "fed_lora, lorm", vary: *factors, fields: *head_rate}
- {config: *overlapping, seeds: 100, methods: lora_lda, vary: *lora}
- {config: *overlapping, seeds: 100, methods: pilora, vary: *prototypes}
- {config: *overlapping, seeds: 100, methods: fed_mos, vary: *adapters}
- {config: *overlapping, seeds: 100, methods: *whole_model, vary: *weights, fields: *head_rate}
- config: *overlapping
  seeds: 100
  methods: target
  vary: *weights
  fields: {train.learning_rate: 0.002, method.synthesis_rounds: 10, method.generator_steps: 10, method.warmup_rounds: 7, method.student_steps: 10}
