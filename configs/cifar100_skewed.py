"""Five clients share ten classes of CIFAR-100 very unevenly, so a model of a client's own has much to gain.

    python launch.py --config=configs/cifar100_skewed.py[:METHOD] [--config.data.path=CIFAR_100_FOLDER]

docs/new-knowledge.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "ditto") -> ConfigDict:
    config = c2.base_config(method, "class_incremental")
    config.data.update(name="cifar100", resize="stretch", centre_share=1.0)
    config.backbone.update(name="timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k", image_size=96)
    config.scenario.update(clients=5, phases=1, rounds_per_phase=6, classes_per_task=10, class_order="seeded", beta=0.1)
    config.scenario.update(max_train_per_class=30, max_test_per_class=30)
    config.train.update(epochs=1, batch_size=8, learning_rate=0.003, augment="none")
    if method == "fedema":
        config.train.update(augment="crop", crop_area=(0.3, 1.0))
    tuned = {"first_block": 7, "rank": 4, "encoder_learning_rate": 0.003}
    config.method.update({name: value for name, value in tuned.items() if name in config.method})
    return config
