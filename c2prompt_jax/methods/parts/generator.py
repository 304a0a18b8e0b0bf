"""A small convolutional generator of images: a dense layer, and two doublings of the resolution."""

import math
from functools import partial

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, PyTree, einsum

LATENT_WIDTH = 256
_CHANNELS = (128, 128, 64)


@partial(jax.jit, static_argnums=1)
def initial_generator(key: Array, side: int) -> PyTree:
    def layer(index: int, *shape: int) -> Array:
        bound = math.prod(shape[:-1]) ** -0.5
        return jax.random.uniform(jax.random.fold_in(key, index), shape, minval=-bound, maxval=bound)

    sizes = zip(_CHANNELS, (*_CHANNELS[1:], 3), strict=True)
    return {
        "dense": layer(0, LATENT_WIDTH, math.ceil(side / 4) ** 2 * _CHANNELS[0]),
        "kernels": [layer(index, 3, 3, *size) for index, size in enumerate(sizes, 1)],
        "norms": [{"scale": jnp.ones(channels), "bias": jnp.zeros(channels)} for channels in _CHANNELS],
        "bias": jnp.zeros(3),
    }


def generate(generator: PyTree, latents: Array, side: int) -> Array:
    """Latents [B, LATENT_WIDTH] to pixels [B, side, side, 3] in [0, 1]."""
    quarter, (first_norm, *norms), (*kernels, last_kernel) = (
        math.ceil(side / 4),
        generator["norms"],
        generator["kernels"],
    )
    maps = einsum("bl,lm->bm", latents, generator["dense"]).reshape(len(latents), quarter, quarter, -1)
    maps = _batch_norm(first_norm, maps)
    for kernel, norm in zip(kernels, norms, strict=True):
        maps = jax.nn.leaky_relu(_batch_norm(norm, _convolve(kernel, maps, enlargement=2)), 0.2)
    return jax.nn.sigmoid(_convolve(last_kernel, maps) + generator["bias"])[:, :side, :side]


def _batch_norm(norm: PyTree, maps: Array) -> Array:
    return jnp.asarray(jax.nn.standardize(maps, axis=(0, 1, 2)) * norm["scale"] + norm["bias"])


def _convolve(kernel: Array, maps: Array, enlargement: int = 1) -> Array:
    """A 3 x 3 convolution of square maps [B, side, side, C], after each pixel is repeated `enlargement` times each way.

    It is written as matrix products, because XLA's CPU backend does not optimise a convolution's gradient inside a
    loop. The products also come before the enlargement, where there are fewer pixels.
    """
    side = enlargement * maps.shape[1]

    def tap(row: int, column: int) -> Array:
        mixed = einsum("byxi,io->byxo", maps, kernel[row, column])
        enlarged = mixed.repeat(enlargement, axis=1).repeat(enlargement, axis=2)
        return jnp.pad(enlarged, ((0, 0), (1, 1), (1, 1), (0, 0)))[:, row : row + side, column : column + side]

    return jnp.asarray(sum(tap(row, column) for row in range(3) for column in range(3)))
