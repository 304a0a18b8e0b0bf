"""Diagonal Gaussians of each class's features, estimated by clients and merged by the server (Eqs. 4-5)."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from c2prompt_jax.base.arrays import Array, einsum, shares


class Moments(NamedTuple):
    mean: Array  # [C, D]
    variance: Array  # [C, D], of the population
    images: Array  # [C]


def merge(means: ArrayLike, variances: ArrayLike, counts: ArrayLike) -> tuple[Array, Array]:
    """Eqs. 4-5: the mean and population variance [C, D] of K clients' pooled samples.

    `means` and `variances` are [K, C, D], and `counts` is [K, C]. A part whose count is 0 is ignored,
    whatever it holds, and a class that nobody has gets zeros.

    >>> mean, variance = merge([[[0.0]], [[4.0]]], [[[1.0]], [[1.0]]], [[3], [1]])
    >>> mean.item(), variance.item()
    (1.0, 4.0)
    """
    counts = jnp.asarray(counts) * 1.0
    present = counts[..., None] > 0
    means, variances = jnp.where(present, jnp.asarray(means), 0), jnp.where(present, jnp.asarray(variances), 0)
    weights = shares(counts.T)
    mean = einsum("ck,kcd->cd", weights, means)
    # Centred first, since E[x²] - E[x]², as Eq. 5 is printed, cancels in float32.
    return mean, einsum("ck,kcd->cd", weights, variances + jnp.square(means - mean))


def moments_of(features: Array, membership: Array) -> Moments:
    """The moments of `features` [B, D] by class. `membership` [B, C] is one-hot, or all zero for padding."""
    weights = shares(membership.T)
    mean = einsum("cb,bd->cd", weights, features)
    deviations = features - einsum("bc,cd->bd", membership, mean)
    return Moments(mean, einsum("cb,bd->cd", weights, jnp.square(deviations)), membership.sum(0))


def combine(first: Moments, second: Moments) -> Moments:
    both = jax.tree.map(lambda *parts: jnp.stack(parts), first, second)
    return Moments(*merge(*both), both.images.sum(0))


@jax.jit
def absorb(known: Moments, uploads: Moments, classes: Array) -> Moments:
    """Merges clients' moments [K, Y, ...] of the real classes `classes` [K, Y] into those of all classes."""

    def absorb_client(known: Moments, upload: tuple[Moments, Array]) -> tuple[Moments, None]:
        moments, rows = upload
        merged = combine(jax.tree.map(lambda leaf: leaf[rows], known), moments)
        rows = jnp.where(moments.images > 0, rows, len(known.images))
        return jax.tree.map(lambda leaf, new: leaf.at[rows].set(new, mode="drop"), known, merged), None

    return jax.lax.scan(absorb_client, known, (uploads, classes))[0]


@jax.jit
def usable_variance(moments: Moments, min_images: int, relative_floor: float, absolute_floor: float) -> Array:
    """Variances [C, D] that are safe to divide by.

    A class with fewer than `min_images` takes the pooled within-class variance, or 1 if no class has enough.
    """
    enough = moments.images >= min_images
    pooled = einsum("c,cd->d", shares(jnp.where(enough, moments.images, 0)), moments.variance)
    variance = jnp.where(enough[:, None], moments.variance, jnp.where(enough.any(), pooled, 1))
    return jnp.maximum(variance, jnp.maximum(relative_floor * variance.mean(-1, keepdims=True), absolute_floor))
