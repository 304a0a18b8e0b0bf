# LCDC alone, on validation images: its budget, L_c and p.
- {config: configs/overlapping_validation.py, methods: powder, seeds: 100-102, fields: {method.prompt_length: 2}}
- config: configs/overlapping_validation.py
  seeds: 100-102
  vary: {method.lcdc_epochs: [1, 5]}
  fields: &alone {method.prompt_length: 2, method.cpa: false}
- {config: configs/overlapping_validation.py, seeds: 100-102, vary: {method.lcdc_length: [1, 6]}, fields: *alone}
- {config: configs/overlapping_validation.py, seeds: 100-102, vary: {method.lcdc_probability: [0.3, 1]}, fields: *alone}
