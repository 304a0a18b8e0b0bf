"""`hundred_classes.py`, scored on 16 validation images of each class and on no test image."""

from pathlib import Path

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.get_config(Path(__file__).with_name("hundred_classes.py"), method)
    config.data.update(validation_share=0.2, split_seed=0)
    config.evaluation.test = False
    return config
