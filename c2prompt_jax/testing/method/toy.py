"""A problem that any method should solve: six colours under noise, on a narrow random backbone of ViT-B's depth."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from c2prompt_jax.backbone.loading import Weights
from c2prompt_jax.backbone.random import NAMES, random_architecture, random_backbone
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.reuse import reused, reusing
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.config import base_config, set_field
from c2prompt_jax.data.own.arrays import Arrays
from c2prompt_jax.runner.experiment import Experiment, prepare_experiment, settings_for

_DEPTH = 12
_COLOURS = np.array([[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 1, 1], [1, 0, 1], [1, 1, 0]])
_SCENARIOS: dict[str, dict[str, Any]] = {
    "overlapping": {"phases": 2, "classes_per_task": 3, "share": 0.2, "slicing": "disjoint"},
    "class_incremental": {"phases": 2, "beta": 2.0, "min_images": 2, "max_train_per_class": 12},
    "domains": {"max_train_per_class": 6},
}
_FIELDS = {
    "backbone.name": "random:tiny",
    "backbone.image_size": 8,
    "data.centre_share": 1.0,
    "scenario.clients": 4,
    "scenario.rounds_per_phase": 2,
    "train.epochs": 6,
    "train.batch_size": 7,  # Two micro-batches of 4, so that every batch is padded.
    "train.learning_rate": 0.02,
    "train.augment": "none",
    "runtime.micro_batch": 4,
    "runtime.client_chunk": 2,
    "runtime.devices": 1,
    "runtime.precision": "float32",
    "runtime.feature_cache": False,
}


def toy_settings(method: str, scenario: str, fields: Mapping[str, Any]) -> Settings:
    config = base_config(method, scenario)
    config.scenario.update(_SCENARIOS[scenario])
    for field, value in {**_FIELDS, **fields}.items():
        set_field(config, field, value)
    settings = settings_for(config, None, _images())
    if settings.backbone.name not in NAMES or settings.federation.mode != "federated" or settings.origin.workdir:
        raise C2PromptError(
            "check_method starts a federation of its own on random weights. "
            "Leave backbone.name, federation.mode and origin.workdir out of `fields`."
        )
    return settings


def toy_experiment(settings: Settings) -> Experiment:
    shape = random_architecture(settings.backbone.name, settings.backbone.image_size)
    shape = replace(shape, depth=_DEPTH, patch=shape.patch if shape.image_size % 2 else shape.image_size // 2)
    with reusing():  # The experiment then finds these weights, and does not load those of the name.
        reused(settings.backbone, lambda: Weights(random_backbone(shape), settings.backbone.name))
        return prepare_experiment(settings, _images())


def _images() -> Arrays:
    """Of each colour, 20 training images and 4 test images, half of them in a striped domain."""

    def draw(split: str, each: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        labels, striped = np.repeat(np.arange(len(_COLOURS)), each), np.arange(len(_COLOURS) * each) % 2
        noise = random_for(0, f"toy {split} images").randint(0, 50, (len(labels), 8, 8, 3))
        stripes = np.outer(striped, np.arange(8) % 2)[..., None, None]
        images = 170 * _COLOURS[labels, None, None] + 25 * stripes + noise
        return images.astype(np.uint8), labels, np.take(["plain", "striped"], striped)

    (images, labels, domains), (test_images, test_labels, test_domains) = draw("training", 20), draw("test", 4)
    return Arrays(images, labels, test_images, test_labels, domains=domains, test_domains=test_domains)
