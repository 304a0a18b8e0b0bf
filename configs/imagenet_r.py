"""ImageNet-R at the paper's settings: 5 clients learn 13 overlapping tasks of 20 classes. Downloads 2.2 GB.

    python launch.py --config=configs/imagenet_r.py[:METHOD] [--config.data.path=YOUR_COPY]

The paper's figures (Table 1), not ours:

              Avg    AIA     FM    FT     BT    CT
    Powder    84.69  84.08  -0.54  4.48  1.95  6.04
    C²Prompt  87.20  85.93  -0.36  7.63  1.12  8.52

We have not run this config in full. docs/reproducing.md has the command for each row.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method)
    config.backbone.update(pixel_mean=(0.0, 0.0, 0.0), pixel_std=(1.0, 1.0, 1.0), epsilon=1e-6)
    config.data.update(name="imagenet_r")
    config.scenario.update(classes_per_task=20, share=0.2, slicing="by_phase")
    config.train.update(epochs=10, batch_size=64, augment="crop")
    return config
