# The paper's tables at full size, with our methods added. It has never been run: it needs the datasets and an accelerator.
#   c2prompt sweep experiments/paper.yaml --yes --workdir=runs/paper [--shard=I/N]
#   c2prompt report runs/paper --baseline=c2prompt

# Tables 1, 2 and 5, and Figure 3. All methods get the same tasks under a seed.
- config: imagenet_r
  methods: &all c2prompt_plus, c2prompt, c2prompt_released, powder, fed_l2p, fed_dual, fed_coda, fed_cprompt, linear, ncm, ridge
  seeds: &seeds 0-2
  fields: &transfer {evaluation.references: true}
- {config: domainnet, methods: *all, seeds: *seeds, fields: *transfer}
- {config: cifar100, methods: *all, seeds: *seeds, fields: *transfer}

# Figure 4: LCDC alone, and CPA alone.
- {config: imagenet_r, methods: c2prompt, seeds: *seeds, vary: {method.cpa: false}, fields: *transfer}
- {config: imagenet_r, methods: c2prompt, seeds: *seeds, vary: {method.lcdc: false}, fields: *transfer}

# Tables 3 and 4.
- {config: imagenet_r_fcil, methods: *all, seeds: *seeds, vary: &skews {scenario.beta: [0.5, 0.1, 0.05]}}
- {config: cifar100_fcil, methods: *all, seeds: *seeds, vary: *skews}
