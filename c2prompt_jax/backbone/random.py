"""Backbones with seeded random weights, for tests and benchmarks."""

from typing import Any

import numpy as np

from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.seeds import random_for

_SHAPES: dict[str, dict[str, Any]] = {
    "random:tiny": {"width": 32, "depth": 8, "heads": 2, "mlp_width": 64},
    "random:small": {"width": 48, "depth": 8, "heads": 3, "mlp_width": 80},
    "random:vit_b16": {"width": 768, "depth": 12, "heads": 12, "mlp_width": 3072},
}
NAMES = tuple(_SHAPES)


def random_architecture(name: str, image_size: int) -> Architecture:
    """The two little networks cut an image into a small grid, so that they suit any size and stay cheap."""
    grid = next(cells for cells in (4, 3, 2, 5, 7, 1) if image_size % cells == 0)
    patch = 16 if name == "random:vit_b16" else image_size // grid
    half: Any = (0.5, 0.5, 0.5)
    return Architecture(
        **_SHAPES[name], patch=patch, image_size=image_size, epsilon=1e-6, pixel_mean=half, pixel_std=half
    )


def random_backbone(shape: Architecture) -> Backbone:
    random = random_for(0, "random backbone")
    width, depth = shape.width, shape.depth

    def uniform(bound: float, *size: int) -> np.ndarray:
        return random.uniform(-bound, bound, size).astype(np.float32)

    def dense(*size: int) -> PyTree:
        return {"kernel": uniform((3 / size[-2]) ** 0.5, *size), "bias": uniform(0.02, *size[:-2], size[-1])}

    def norm(*size: int) -> PyTree:
        return {"scale": 1 + uniform(0.1, *size), "bias": uniform(0.02, *size)}

    embedding = {
        "patches": dense(3 * shape.patch**2, width),
        "class_token": uniform(0.1, width),
        "positions": uniform(0.1, shape.tokens, width),
    }
    blocks = {name: dense(depth, width, width) for name in ("query", "key", "value", "output")}
    blocks |= {name: norm(depth, width) for name in ("attention_norm", "mlp_norm")}
    blocks |= {"expand": dense(depth, width, shape.mlp_width), "contract": dense(depth, shape.mlp_width, width)}
    return Backbone(embedding, blocks, norm(width), shape)
