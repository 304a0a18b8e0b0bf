"""The class-incremental protocol in miniature: 5 clients, five 10-class tasks, 10 training and 20 test images a class.

    python launch.py --config=configs/cifar100_fcil_small.py[:METHOD] [--config.data.path=CIFAR_100_FOLDER]

docs/results.md gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method, "class_incremental")
    config.data.update(name="cifar100", resize="stretch", centre_share=1.0)
    config.backbone.update(name="facebook/dinov2-small", image_size=84)
    config.scenario.update(clients=5, phases=5, rounds_per_phase=2, classes_per_task=10, beta=0.5, min_images=0)
    config.scenario.update(max_train_per_class=10, max_test_per_class=20)
    # A client takes about 12 steps on a task, too few for the baselines' published rate of 0.001.
    config.train.update(epochs=2, batch_size=8, learning_rate=0.005, augment="none")
    # The published 24 or 25 tokens would drown so few patches. Prefixes do no such harm.
    if method in ("powder", "c2prompt", "c2prompt_released", "fed_l2p"):
        config.method.prompt_length = 1 if method == "fed_l2p" else 2
    return config
