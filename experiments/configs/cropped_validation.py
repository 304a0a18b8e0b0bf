"""`overlapping_validation.py` with the paper's random crops, and with epochs enough for fixed crops to repeat."""

from pathlib import Path

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "powder") -> ConfigDict:
    config = c2.get_config(Path(__file__).with_name("overlapping_validation.py"), method)
    config.train.update(augment="crop", epochs=4)
    config.method.prompt_length = 2
    return config
