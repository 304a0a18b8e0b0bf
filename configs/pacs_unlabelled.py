"""Three clients have a labelled domain of PACS each, and a fourth has sketches without labels.

    python launch.py --config=configs/pacs_unlabelled.py[:fade] --config.data.path=PACS_FOLDER

A method that has no use for the fourth, such as fed_lora, gives the score without adaptation.

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "kd3a") -> ConfigDict:
    config = c2.get_config("pacs_unseen", method)
    config.scenario.update(held_out=None, unlabelled="sketch")
    return config
