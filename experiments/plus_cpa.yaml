# Whether CPA's gain in plus_parts.yaml repeats on the test seeds.
- {config: configs/overlapping.py, methods: c2prompt_plus, seeds: 0-2}
- {config: configs/overlapping.py, methods: c2prompt_plus, seeds: 0-2, fields: {method.cpa: true}}
