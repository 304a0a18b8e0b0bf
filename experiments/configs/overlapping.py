"""`cifar100_small` cut to about two minutes: three clients learn four tasks, in about as many steps a phase."""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.get_config("cifar100_small", method)
    config.scenario.update(clients=3, phases=2, rounds_per_phase=2, share=0.125)
    config.train.update(epochs=2, batch_size=10)
    config.evaluation.task_free = False
    return config
