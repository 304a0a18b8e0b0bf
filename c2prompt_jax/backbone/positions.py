"""Position embeddings at another image size, resized as PyTorch resizes them."""

import math

import numpy as np

_SHARPNESS = -0.75  # PyTorch's bicubic kernel. Those of JAX and Pillow have -0.5.


def resize_positions(positions: np.ndarray, side: int) -> np.ndarray:
    """Embeddings [1 + n², D], the class token's first, to [1 + side², D]."""
    trained_side = math.isqrt(len(positions) - 1)
    weights = _bicubic_weights(trained_side, side)
    grid = positions[1:].reshape(trained_side, trained_side, -1)
    resized = np.einsum("yh,xw,hwd->yxd", weights, weights, grid, optimize=True)
    return np.concatenate([positions[:1], resized.reshape(side * side, -1)], dtype=np.float32)


def _bicubic_weights(inputs: int, outputs: int) -> np.ndarray:
    centres = (np.arange(outputs)[:, None] + 0.5) * inputs / outputs - 0.5
    taps = np.floor(centres).astype(int) + np.arange(-1, 3)
    distance = np.abs(taps - centres)
    near = ((_SHARPNESS + 2) * distance - (_SHARPNESS + 3)) * distance**2 + 1
    far = _SHARPNESS * (((distance - 5) * distance + 8) * distance - 4)
    weights = np.zeros((outputs, inputs))
    np.add.at(weights, (np.arange(outputs)[:, None], taps.clip(0, inputs - 1)), np.where(distance <= 1, near, far))
    return weights
