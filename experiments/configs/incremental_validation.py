"""`cifar100_fcil_small` at β = 0.05, scored on 16 validation images of each class and on no test image."""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.get_config("cifar100_fcil_small", method)
    config.data.update(validation_share=0.2, split_seed=0)
    config.scenario.update(beta=0.05, max_test_per_class=16)
    config.evaluation.test = False
    return config
