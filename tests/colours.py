"""A problem that any method should solve: six colours under noise, in domains that are striped differently."""

import numpy as np

import c2prompt_jax as c2
from c2prompt_jax.config import set_field

COLOURS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]])
DOMAINS = ("plain", "rows", "columns", "dots")

SCENARIOS = {
    "overlapping": {"clients": 3, "phases": 2, "classes_per_task": 3, "share": 0.2, "slicing": "disjoint"},
    "class_incremental": {"clients": 3, "phases": 2, "beta": 2.0, "min_images": 0, "max_train_per_class": 12},
    "domains": {"clients": 3, "held_out": "dots", "max_train_per_class": 4},
}
QUICK_SYNTHESIS = {
    "synthesis_rounds": 3,
    "synthesis_batch": 5,
    "generator_steps": 10,
    "warmup_rounds": 1,
    "student_steps": 2,
}
# Few and late blocks, so that a step compiles quickly.
_SMALL = {
    "blocks": (7,),
    "shared_blocks": (6,),
    "prompt_length": 2,
    "shared_length": 2,
    "components": 5,
    "lcdc_epochs": 1,
    "first_block": 7,
    "rank": 3,
    "exemplars": 9,
    "random_features": 0,
    "regulariser": None,
    "projector_widths": (9, 5),
    "discriminator_width": 5,
    "prototype_width": 11,
    "public_images": 13,
    "publishes_unlabelled": True,
    **QUICK_SYNTHESIS,
}


def colours(names=range(6), seed=0):
    random, stripes = np.random.default_rng(seed), np.arange(8) % 2
    patterns = np.stack(np.broadcast_arrays(0, stripes[:, None], stripes, np.outer(stripes, stripes)))
    labels, domains = (grid.ravel() for grid in np.meshgrid(np.repeat(list(names), 10), np.arange(4)))
    images = 170 * COLOURS[labels, None, None] + 25 * patterns[domains, ..., None]
    images = images + random.integers(0, 50, images.shape)
    return c2.Arrays(images.astype(np.uint8), labels, domains=np.take(DOMAINS, domains))


def colour_config(method, scenario="class_incremental", **changes):
    """Name a field as `train__epochs`."""
    config = c2.base_config(method, scenario)
    config.backbone.update(name="random:tiny", image_size=8)
    config.data.centre_share = 1.0
    config.scenario.update(SCENARIOS[scenario], rounds_per_phase=2)
    config.train.update(epochs=6, batch_size=7, learning_rate=0.02, augment="none")
    config.method.update({name: value for name, value in _SMALL.items() if name in config.method})
    config.runtime.update(quiet=True, precision="float32", attention="plain")
    for name, value in changes.items():
        set_field(config, name.replace("__", "."), value)
    return config


def scores(result):
    """What two equal runs have in common."""
    rounds = [{name: entry[name] for name in entry if "seconds" not in name} for entry in result.report["rounds"]]
    return rounds, *(result.report[name] for name in ("accuracy", "task_free", "held_out", "bytes", "matrices"))
