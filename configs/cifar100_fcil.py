"""Class-incremental CIFAR-100: 10 clients learn 10 tasks of 10 classes, and the task is not given at test time.

    python launch.py --config=configs/cifar100_fcil.py[:METHOD] [--config.scenario.beta=0.05]

The paper's FAA (Table 4), not ours:

              β = 0.5    0.1    0.05
    Powder      87.46  85.33  82.03
    C²Prompt    89.93  87.67  83.25

We have not run this config in full. It downloads 169 MB, unless --config.data.path gives your copy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method, "class_incremental")
    config.backbone.name = "timm/vit_base_patch16_224.augreg_in21k"
    config.backbone.update(pixel_mean=(0.5, 0.5, 0.5), pixel_std=(0.5, 0.5, 0.5), epsilon=1e-6)
    config.data.update(name="cifar100", resize="stretch", interpolation="bicubic")
    config.scenario.update(clients=10, phases=10, rounds_per_phase=5, beta=0.5)
    config.train.update(epochs=5, batch_size=16, augment="flip")
    return config
