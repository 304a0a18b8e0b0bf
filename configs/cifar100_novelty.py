"""The tasks of cifar100_fcil_small. After each, the classes yet to come should be told from the known ones.

    python launch.py --config=configs/cifar100_novelty.py[:METHOD] [--config.evaluation.novelty=mahalanobis]

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "ridge") -> ConfigDict:
    config = c2.get_config("cifar100_fcil_small", method)
    config.data.validation_share = 0.2
    config.evaluation.novelty = "energy"
    return config
