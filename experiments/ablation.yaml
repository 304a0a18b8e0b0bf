# The paper's ablation, on test images, beside c2prompt_plus and the solved heads.
- config: configs/overlapping.py
  methods: powder, c2prompt, c2prompt_plus, ridge, ncm
  seeds: 0-2
  fields: {method.prompt_length: 2, method.regulariser: 1000}
- {config: configs/overlapping.py, methods: c2prompt, seeds: 0-2, fields: {method.prompt_length: 2, method.lcdc: false}}
- {config: configs/overlapping.py, methods: c2prompt, seeds: 0-2, fields: {method.prompt_length: 2, method.cpa: false}}
- {config: configs/overlapping.py, methods: c2prompt_released, seeds: 0-2, fields: {method.prompt_length: 2}}
