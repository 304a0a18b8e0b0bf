"""From stored test images to logits. Evaluation and a loaded model both go through here."""

from dataclasses import field
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax.backbone.attention_maps import AttentionRecorder
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.arrays import STATIC, Array, pytree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.data.views import view
from c2prompt_jax.methods.predictor import PixelPredictor, Predictor


@pytree
class Frozen:
    """The backbone, and the block at which a method takes over from it."""

    backbone: Backbone
    first_block: int = field(metadata=STATIC)


@jax.jit
def pixels_of(images: Array) -> Array:
    return view(images, None, None, images.shape[1])


@jax.jit
def encode(frozen: Frozen, images: Array) -> Array:
    """uint8 images to the input of the method's first block."""
    return frozen.backbone.encode(pixels_of(images), frozen.first_block)


@jax.jit
def query_of(frozen: Frozen, hidden: Array) -> Array:
    return frozen.backbone.finish(hidden, frozen.first_block)


@jax.jit
def predict(frozen: Frozen, predictor: Predictor, inputs: Array | None, query: Array, task: Array | None) -> Array:
    """`inputs` are the first block's, pixels for a `PixelPredictor`, or None for one that reads only the query."""
    return predictor.predict(frozen.backbone, _or_zeros(inputs, frozen, predictor, query), query, task)


def _or_zeros(inputs: Array | None, frozen: Frozen, predictor: Predictor, query: Array) -> Array:
    return jnp.zeros((len(query), *input_shape(frozen.backbone, predictor))) if inputs is None else inputs


def input_shape(backbone: Backbone, predictor: Predictor) -> tuple[int, ...]:
    """Of what a predictor is given of one image, besides its query."""
    shape = backbone.architecture
    is_pixels = isinstance(predictor, PixelPredictor)
    return (shape.image_size, shape.image_size, 3) if is_pixels else (shape.tokens, shape.width)


@jax.jit
def unknown_score(frozen: Frozen, predictor: Predictor, seen: Array, inputs: Array | None, query: Array) -> Array:
    """The predictor's own score, or else the energy of the logits of the classes `seen` [C]."""
    inputs = _or_zeros(inputs, frozen, predictor, query)
    if (score := predictor.unknown_score(frozen.backbone, inputs, query)) is not None:
        return score
    return -jax.nn.logsumexp(predictor.predict(frozen.backbone, inputs, query, None), axis=1, where=seen)


@jax.jit
def attention(frozen: Frozen, predictor: Predictor, inputs: Array, query: Array) -> Array:
    recorder: Any = AttentionRecorder(frozen.backbone)
    predictor.predict(recorder, inputs, query, None)
    if not recorder.maps:
        raise C2PromptError("This method has no prompts, so it has no attention to draw.")
    side = frozen.backbone.architecture.image_size // frozen.backbone.architecture.patch
    return jnp.stack(recorder.maps).mean(0).reshape(-1, side, side)
