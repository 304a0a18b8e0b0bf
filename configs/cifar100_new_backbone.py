"""Thirty classes of CIFAR-100 on a small backbone. A second run learns thirty more on a better one.

    python launch.py --config=configs/cifar100_new_backbone.py --workdir=runs/old
    python launch.py --config=configs/cifar100_new_backbone.py --workdir=runs/new --config.origin.workdir=runs/old \\
        --config.scenario.first_class=30 --config.backbone.name=facebook/dinov2-small --config.backbone.image_size=84

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "ridge") -> ConfigDict:
    config = c2.get_config("cifar100_fcil_small", method)
    config.backbone.update(name="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", image_size=96)
    config.scenario.update(
        phases=1, classes_per_task=30, class_order="seeded", max_train_per_class=20, max_test_per_class=10
    )
    config.train.epochs = 1
    return config
