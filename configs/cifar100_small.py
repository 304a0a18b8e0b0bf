"""The paper's protocol in miniature: nine 10-class tasks, with 6 training and 20 test images of each class.

    python launch.py --config=configs/cifar100_small.py [--config.data.path=CIFAR_100_FOLDER]

docs/results.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method)
    config.data.update(name="cifar100", resize="stretch", centre_share=1.0)
    config.backbone.update(name="facebook/dinov2-small", image_size=84)
    config.scenario.update(phases=3, classes_per_task=10, share=0.1, slicing="disjoint")
    config.scenario.update(max_train_per_class=6, max_test_per_class=20)
    config.train.update(epochs=3, batch_size=20, augment="none")
    return config
