"""The experiment that the sites run. It is an ordinary config, and may define a method or a rule of your own."""

import c2prompt_jax as c2


def get_config(method="c2prompt_plus", scenario="class_incremental"):
    config = c2.base_config(method, scenario)
    config.data.update(resize="stretch", centre_share=1.0)
    config.backbone.update(name="facebook/dinov2-small", image_size=56)
    config.scenario.update(phases=None, rounds_per_phase=2)  # Sites without phases get tasks sized to their classes.
    config.train.update(epochs=1, batch_size=20, learning_rate=0.002, augment="none")
    return config
