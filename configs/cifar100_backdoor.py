"""One of five clients stamps half of its images, and multiplies its update by five to make the average its own.

    python launch.py --config=configs/cifar100_backdoor.py --config.aggregator.rule=median \\
        --config.aggregator.with_heads

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "fed_lora") -> ConfigDict:
    config = c2.get_config("cifar100_skewed", method)
    config.scenario.update(beta=10.0, max_train_per_class=24, max_test_per_class=20)
    config.federation.update(backdoor_clients=(0,), scaled_clients=(0,), update_scale=5.0)
    return config
