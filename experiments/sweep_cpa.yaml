# CPA alone, on validation images: τ, and the histograms' normalisation.
- {config: configs/overlapping_validation.py, methods: powder, seeds: 100-102, fields: {method.prompt_length: 2}}
- config: configs/overlapping_validation.py
  seeds: 100-102
  vary: {method.tau: [0.01, 0.1, 1]}
  fields: {method.prompt_length: 2, method.lcdc: false}
- config: configs/overlapping_validation.py
  seeds: 100-102
  fields: {method.prompt_length: 2, method.lcdc: false, method.normalise_histograms: false}
# Where CPA has the most to gain: every task shares at least half of its classes with its parent.
- config: configs/overlapping_validation.py
  methods: powder, c2prompt
  seeds: 100-102
  fields: {method.prompt_length: 2, method.lcdc: false, scenario.min_overlap: 5}
