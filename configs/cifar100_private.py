"""All of CIFAR-100 in ten tasks over ten clients, with a head that is differentially private for each image.

    python launch.py --config=configs/cifar100_private.py[:ncm|ridge|c2prompt_plus] [--config.privacy.epsilon=4]

It needs the `privacy` extra. docs/privacy.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "ridge") -> ConfigDict:
    config = c2.get_config("cifar100_fcil_small", method)
    config.scenario.update(clients=10, phases=10, rounds_per_phase=1, max_train_per_class=None, max_test_per_class=None)
    config.privacy.update(epsilon=1.0, unit="image")
    return config
