# The paper's weights at 224 px, on 20 training and 20 test images of each class, with every method's defaults.
config: cifar100_frozen
methods: ridge, lora_lda, stsa, c2prompt_plus
seeds: 0
fields:
  scenario: {beta: 0.05, phases: 5, rounds_per_phase: 2, min_images: 0, class_order: seeded, max_train_per_class: 20, max_test_per_class: 20}
  train.epochs: 1
  runtime.precision: bfloat16
