"""DomainNet at the paper's settings: 5 clients learn 13 overlapping tasks of 35 classes. Downloads 18.4 GB.

    python launch.py --config=configs/domainnet.py[:METHOD] [--config.data.path=YOUR_COPY] [--yes]

The paper's figures (Table 1), not ours:

              Avg    AIA     FM    FT     BT    CT
    Powder    75.98  77.28   0.10  1.28  0.14  1.40
    C²Prompt  78.88  77.55  -0.02  3.87  0.23  4.05

We have not run this config in full. docs/reproducing.md has the command for each row.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method)
    config.backbone.update(pixel_mean=(0.0, 0.0, 0.0), pixel_std=(1.0, 1.0, 1.0), epsilon=1e-6)
    config.data.update(name="domainnet")
    config.scenario.update(classes_per_task=35, share=0.02, slicing="disjoint")
    config.train.update(epochs=4, batch_size=32, augment="crop")
    if method == "c2prompt_released":
        config.method.update(round_exponents=(1.0,), top_tasks=4, top_tasks_per_phase=0, late_top_tasks=2)
    return config
