"""CIFAR-100 at the paper's settings: 5 clients learn 13 overlapping tasks of 20 classes. Downloads 169 MB.

    python launch.py --config=configs/cifar100.py[:METHOD] [--config.data.path=YOUR_COPY]

The paper's figures (Table 5), not ours:

              Avg    AIA     FM    FT     BT    CT
    Powder    95.78  95.83   0.35  2.03  -0.36  1.74
    C²Prompt  97.32  96.78  -0.05  2.57   0.31  2.82

We have not run this config in full. docs/reproducing.md has the command for each row.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method)
    config.backbone.update(pixel_mean=(0.0, 0.0, 0.0), pixel_std=(1.0, 1.0, 1.0), epsilon=1e-6)
    config.data.update(name="cifar100", resize="stretch", centre_share=1.0)
    config.scenario.update(classes_per_task=20, share=0.2, slicing="by_phase")
    config.train.update(epochs=10, batch_size=64, augment="crop")
    return config
