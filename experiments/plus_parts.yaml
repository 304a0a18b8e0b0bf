# What each part of c2prompt_plus is worth, on validation images.
- {config: configs/overlapping_validation.py, methods: "c2prompt_plus, ridge", seeds: 100-102, fields: {method.regulariser: 1000}}
- {config: configs/overlapping_validation.py, methods: c2prompt_plus, seeds: 100-102, fields: {method.shrinkage: 1}}
- {config: configs/overlapping_validation.py, methods: c2prompt_plus, seeds: 100-102, fields: {method.train_heads: true}}
- {config: configs/overlapping_validation.py, methods: c2prompt_plus, seeds: 100-102, fields: {method.lcdc: true, method.cpa: true}}
- {config: configs/overlapping_validation.py, methods: c2prompt_plus, seeds: 100-102, fields: {method.lcdc: true}}
- {config: configs/overlapping_validation.py, methods: c2prompt_plus, seeds: 100-102, fields: {method.cpa: true}}
- {config: configs/incremental_validation.py, methods: c2prompt_plus, seeds: 100-102, vary: {method.shrinkage: [0.7, 1]}}
- {config: configs/incremental_validation.py, methods: c2prompt_plus, seeds: 100-102, fields: {method.cpa: true}}
