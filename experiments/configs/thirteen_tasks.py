"""`cifar100`, with its five clients and 13 overlapping tasks, on a small backbone and 16 images a class."""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.get_config("cifar100_small", method)
    config.backbone.image_size = 112
    config.scenario.update(phases=5, classes_per_task=20, share=0.2, slicing="by_phase")
    config.scenario.update(max_train_per_class=16, max_test_per_class=30)
    config.train.update(epochs=2, batch_size=32, augment="flip")
    config.runtime.precision = "bfloat16"
    return config
