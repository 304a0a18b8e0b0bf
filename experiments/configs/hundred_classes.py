"""`cifar100_fcil` at β = 0.05, with all its classes, tasks and clients, on a small backbone and 80 images a class."""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method, "class_incremental")
    config.data.update(name="cifar100", resize="stretch", centre_share=1.0)
    config.backbone.update(name="facebook/dinov2-small", image_size=112)
    config.scenario.update(clients=10, phases=10, rounds_per_phase=3, beta=0.05, min_images=0, class_order="seeded")
    config.scenario.update(max_train_per_class=80, max_test_per_class=30)
    config.train.update(epochs=2, batch_size=32, augment="flip")
    config.runtime.precision = "bfloat16"
    return config
