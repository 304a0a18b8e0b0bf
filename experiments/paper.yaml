# Every row of the paper's tables at full size, and then the methods that it leaves out.
# It has never been run: it needs the datasets and an accelerator.
#   c2prompt sweep experiments/paper.yaml --yes --workdir=runs/paper [--shard=I/N]
#   c2prompt report runs/paper --baseline=c2prompt

# Tables 1, 2 and 5, and Figure 3. All methods get the same tasks under a seed.
- config: imagenet_r
  methods: &overlapping fedweit, cfed, glfc, fedspace, fed_l2p, fed_dual, fed_coda, fed_cprompt, powder, pilora, fed_mos, lorm, c2prompt
  seeds: &seeds 0-2
  fields: &transfer {evaluation.references: true}
- {config: domainnet, methods: *overlapping, seeds: *seeds, fields: *transfer}
- {config: cifar100, methods: *overlapping, seeds: *seeds, fields: *transfer}

# Figure 4: LCDC alone, and CPA alone.
- {config: imagenet_r, methods: c2prompt, seeds: *seeds, vary: {method.cpa: false}, fields: *transfer}
- {config: imagenet_r, methods: c2prompt, seeds: *seeds, vary: {method.lcdc: false}, fields: *transfer}

# Tables 3 and 4.
- config: imagenet_r_fcil
  methods: &incremental ewc, lwf, fisher_avg, regmean, ccvr, fed_l2p, fed_coda, fedproto, target, pilora, powder, c2prompt
  seeds: *seeds
  vary: &skews {scenario.beta: [0.5, 0.1, 0.05]}
- {config: cifar100_fcil, methods: *incremental, seeds: *seeds, vary: *skews}

# LoRM, with the rate and rank that fed-mammoth gives for each column of those two tables.
- {config: imagenet_r_fcil, methods: lorm, seeds: *seeds, fields: {scenario.beta: 0.5, method.rank: 2, train.learning_rate: 3e-3, method.encoder_learning_rate: 3e-3}}
- {config: imagenet_r_fcil, methods: lorm, seeds: *seeds, fields: {scenario.beta: 0.1, method.rank: 32, train.learning_rate: 1e-3, method.encoder_learning_rate: 1e-3}}
- {config: imagenet_r_fcil, methods: lorm, seeds: *seeds, fields: {scenario.beta: 0.05, method.rank: 16, train.learning_rate: 1e-3, method.encoder_learning_rate: 1e-3}}
- {config: cifar100_fcil, methods: lorm, seeds: *seeds, fields: {scenario.beta: 0.5, method.rank: 1, train.learning_rate: 3e-3, method.encoder_learning_rate: 3e-3}}
- {config: cifar100_fcil, methods: lorm, seeds: *seeds, fields: {scenario.beta: 0.1, method.rank: 16, train.learning_rate: 3e-4, method.encoder_learning_rate: 3e-4}}
- {config: cifar100_fcil, methods: lorm, seeds: *seeds, fields: {scenario.beta: 0.05, method.rank: 16, train.learning_rate: 5e-4, method.encoder_learning_rate: 5e-4}}

# Not in the paper.
- config: imagenet_r
  methods: &others lora_lda, c2prompt_plus, c2prompt_released, hgp, stsa, fed_lora, fedavg, linear, ncm, ridge
  seeds: *seeds
  fields: *transfer
- {config: domainnet, methods: *others, seeds: *seeds, fields: *transfer}
- {config: cifar100, methods: *others, seeds: *seeds, fields: *transfer}
- {config: imagenet_r_fcil, methods: *others, seeds: *seeds, vary: *skews}
- {config: cifar100_fcil, methods: *others, seeds: *seeds, vary: *skews}
