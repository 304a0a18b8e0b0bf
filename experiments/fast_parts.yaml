# What each setting for fewer operations costs, alone and together, on validation images. The first entry is exact.
- config: &config configs/cropped_validation.py
  seeds: 100-102
- config: *config
  seeds: 100-102
  vary: {train.fixed_crops: [2, 4]}
  fields: {train.query_view: test, train.patch_dropout: 0.5}
- {config: *config, seeds: 100-102, fields: {train.fixed_crops: 2}}
- {config: *config, seeds: 100-102, fields: {train.query_view: test}}
- {config: *config, seeds: 100-102, fields: {train.patch_dropout: 0.5}}
- config: *config
  seeds: 100-102
  vary: {train.patch_dropout: [0, 0.25]}
  fields: {train.fixed_crops: 2, train.query_view: test}
