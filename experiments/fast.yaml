# `--fast` against the exact procedure, with another method and other seeds than those that chose its settings.
- config: configs/overlapping.py
  seeds: 0-2
  fields: {method.prompt_length: 2, train.augment: crop, train.epochs: 4}
- config: configs/overlapping.py
  seeds: 0-2
  fields: {method.prompt_length: 2, train.augment: crop, train.epochs: 4, train.fixed_crops: 2, train.query_view: test}
