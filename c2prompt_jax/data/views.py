"""Random resized crops and flips. Boxes are drawn on the host, and the device resamples them."""

import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, einsum

_ATTEMPTS = 10


def draw_boxes(
    random: np.random.RandomState, shapes: np.ndarray, area: tuple[float, float], aspect: tuple[float, float]
) -> np.ndarray:
    """Top, left, height and width [N, 4] of a crop from images of heights and widths `shapes` [N, 2].

    As in torchvision's RandomResizedCrop, it is the first of ten attempts that fits, or else the centre.
    """
    size = (len(shapes), _ATTEMPTS)
    areas = shapes.prod(1, keepdims=True) * random.uniform(*area, size)
    ratios = np.exp(random.uniform(np.log(aspect[0]), np.log(aspect[1]), size))
    attempts = np.stack([np.sqrt(areas / ratios), np.sqrt(areas * ratios)], axis=-1).round()
    fits = ((attempts > 0) & (attempts <= shapes[:, None])).all(-1)
    drawn = attempts[np.arange(len(shapes)), fits.argmax(1)]
    anywhere = np.floor(random.uniform(size=shapes.shape) * (shapes - drawn + 1))
    widest = np.minimum(shapes, (shapes[:, ::-1] * [1 / aspect[0], aspect[1]]).round()).clip(1)
    return np.where(
        np.any(fits, axis=1, keepdims=True), np.hstack([anywhere, drawn]), np.hstack([(shapes - widest) // 2, widest])
    )


def view(images: Array, boxes: Array | None, flips: Array | None, size: int) -> Array:
    """uint8 images [B, H, W, 3] to pixels [B, size, size, 3] in [0, 1], cropped to `boxes` [B, 4] and mirrored."""
    pixels = images.astype(jnp.float32) / 255
    if boxes is not None:
        rows = _bilinear_weights(boxes[:, 0], boxes[:, 2], images.shape[1], size)
        columns = _bilinear_weights(boxes[:, 1], boxes[:, 3], images.shape[2], size)
        pixels = einsum("bxw,bywc->byxc", columns, einsum("byh,bhwc->bywc", rows, pixels))
    return pixels if flips is None else jnp.where(flips[:, None, None, None], pixels[:, :, ::-1], pixels)


def _bilinear_weights(start: Array, extent: Array, inputs: int, outputs: int) -> Array:
    """[B, outputs, inputs]: a triangle filter that widens when it reduces, and sees nothing outside the box."""
    start, extent = start[:, None, None], extent[:, None, None]
    centres = start + (jnp.arange(outputs)[:, None] + 0.5) * extent / outputs
    positions = jnp.arange(inputs) + 0.5
    inside = jnp.abs(positions - start - extent / 2) < extent / 2 + 0.499
    weights = jnp.maximum(0, 1 - jnp.abs(positions - centres) / jnp.maximum(extent / outputs, 1)) * inside
    return weights / jnp.maximum(weights.sum(-1, keepdims=True), 1e-9)
