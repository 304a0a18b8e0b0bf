"""Class-incremental ImageNet-R: 10 clients learn 10 tasks of 20 classes, and the task is not given at test time.

    python launch.py --config=configs/imagenet_r_fcil.py[:METHOD] [--config.scenario.beta=0.05]

The paper's FAA (Table 3), not ours:

              β = 0.5    0.1    0.05
    Powder      74.62  67.14  62.26
    C²Prompt    75.23  69.74  68.74

We have not run this config in full. It downloads 2.2 GB, unless --config.data.path gives your copy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.get_config("cifar100_fcil", method)
    config.data.name = "imagenet_r"
    return config
