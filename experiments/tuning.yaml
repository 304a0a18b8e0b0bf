# Four settings for each method that has any: its defaults, and three others.
- config: configs/overlapping_validation.py
  methods: powder, c2prompt
  seeds: 100
  vary: {method.prompt_length: 2, train.learning_rate: [0.002, 0.005, 0.01]}
- config: configs/overlapping_validation.py
  methods: powder, c2prompt, c2prompt_plus, linear, ncm, ridge
  seeds: 100
- config: configs/overlapping_validation.py
  methods: c2prompt_plus
  seeds: 100
  vary: {train.learning_rate: [0.002, 0.01]}
- config: configs/overlapping_validation.py
  methods: c2prompt_plus
  seeds: 100
  vary: {method.prompt_length: 8}
- config: configs/overlapping_validation.py
  methods: ridge
  seeds: 100
  vary: {method.regulariser: [100, 1000, 10000]}
- config: configs/incremental_validation.py
  methods: ridge
  seeds: 100
  vary: {method.regulariser: [None, 1000]}
- config: configs/overlapping_validation.py
  methods: linear
  seeds: 100
  vary: {train.learning_rate: [0.002, 0.01, 0.02]}
- config: configs/overlapping_validation.py
  methods: fed_dual, fed_coda, fed_cprompt
  seeds: 100
  vary: {train.learning_rate: [0.002, 0.005, 0.01, 0.02]}
- config: configs/overlapping_validation.py
  methods: fed_l2p
  seeds: 100
- config: configs/overlapping_validation.py
  methods: fed_l2p
  seeds: 100
  vary: {method.prompt_length: 2, train.learning_rate: [0.002, 0.005, 0.01]}
# A fifth for those that do best at the lowest of their four rates.
- {config: configs/overlapping_validation.py, methods: "linear, fed_dual, fed_coda, fed_cprompt", seeds: 100, vary: {train.learning_rate: 0.001}}
- {config: configs/overlapping_validation.py, methods: fed_l2p, seeds: 100, vary: {method.prompt_length: 2, train.learning_rate: 0.001}}
