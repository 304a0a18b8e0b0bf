"""The clients of cifar100_skewed under plain SGD, where their models drift apart within a round.

    python launch.py --config=configs/cifar100_drift.py --config.aggregator.rule=scaffold    # or moon

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "fed_lora") -> ConfigDict:
    config = c2.get_config("cifar100_skewed", method)
    config.scenario.update(max_train_per_class=16)
    config.train.update(optimizer="sgd", learning_rate=0.005, epochs=2)
    tuned = {"first_block": 9, "encoder_learning_rate": 0.05}
    config.method.update({name: value for name, value in tuned.items() if name in config.method})
    return config
