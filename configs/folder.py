"""Your own images: a folder or archive of <class>/<image>, one with train/ and test/ or val/, or a CSV file.

    python launch.py --config=configs/folder.py --config.data.path=PATH

Tasks are sized to the classes found, and each class's images are divided among the tasks that have it.
The backbone suits a CPU. On an accelerator, raise backbone.image_size to 224. docs/data.md has the layouts.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method)
    config.data.update(name="folder")
    config.backbone.update(name="facebook/dinov2-small", image_size=112)
    config.scenario.update(clients=3, phases=3, classes_per_task=None, share=None, slicing="disjoint")
    config.train.update(epochs=3, batch_size=16, learning_rate=0.001, augment="flip")
    return config
