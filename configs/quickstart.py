"""Three clients learn four overlapping tasks of Fashion-MNIST clothes. The images come with the package.

    python launch.py --config=configs/quickstart.py

The README gives the measured time and accuracy.
"""

from ml_collections import ConfigDict

import c2prompt_jax as c2


def get_config(method: str = "c2prompt") -> ConfigDict:
    config = c2.base_config(method)
    config.data.update(name="fashion_mnist_small", resize="stretch", centre_share=1.0)
    config.backbone.update(name="facebook/dinov2-small", image_size=56)
    config.scenario.update(clients=3, phases=2, rounds_per_phase=3, classes_per_task=5, share=0.2, slicing="disjoint")
    config.train.update(epochs=2, batch_size=20, learning_rate=0.002, augment="none")
    if "prompt_length" in config.method:
        config.method.prompt_length = 2  # The paper's 24 tokens would drown these 16 patches.
    return config
