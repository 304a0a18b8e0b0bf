"""The linear discriminant of class Gaussians that share a covariance. The server solves it, in float64."""

import numpy as np

from c2prompt_jax.base.arrays import Array
from c2prompt_jax.equations.distributions import Moments


def pooled_variance(moments: Moments, relative_floor: float, absolute_floor: float) -> np.ndarray:
    """The unbiased within-class variance [D], or 1 while no class has two images."""
    images, variance = np.asarray(moments.images, float), np.asarray(moments.variance, float)
    freedom = (images - 1).clip(0).sum()
    pooled = images @ variance / freedom if freedom else np.ones(variance.shape[1])
    return np.maximum(pooled, max(relative_floor * pooled.mean(), absolute_floor))


def recentred(scatter: Array, before: Moments, after: Moments) -> np.ndarray:
    """A within-class `scatter` [D, D] about the class means `before`, as it is about those `after`."""
    shift = np.asarray(after.mean, float) - np.asarray(before.mean, float)
    return np.asarray(scatter, float) + shift.T * np.asarray(before.images, float) @ shift


def shrunk_correlation(scatter: Array, shrinkage: float) -> np.ndarray:
    """The correlations [D, D] of a `scatter`, moved by the share `shrinkage` towards none."""
    matrix = np.asarray(scatter, float)
    deviation = np.sqrt(matrix.diagonal().clip(1e-30))
    correlation = (1 - shrinkage) * matrix / np.outer(deviation, deviation)
    np.fill_diagonal(correlation, 1)
    return correlation


def solve(moments: Moments, variance: np.ndarray, correlation: np.ndarray) -> dict[str, np.ndarray]:
    """`weight` [C, D] and `bias` [C] of the logits -½ (f - μ)ᵀ Σ⁻¹ (f - μ), less the part that all classes share."""
    return _head(np.asarray(moments.images, float), np.asarray(moments.mean, float), variance, correlation)


def _head(
    images: np.ndarray, means: np.ndarray, variance: np.ndarray, correlation: np.ndarray
) -> dict[str, np.ndarray]:
    # About the mean of all images, so that float32 logits are not small differences of large numbers.
    centre, deviation = images @ means / max(images.sum(), 1), np.sqrt(variance)
    standard = (means - centre) / deviation
    weight = np.linalg.solve(correlation, standard.T).T / deviation
    return {"weight": weight, "bias": -0.5 * (weight * (means + centre)).sum(1)}


def of_sums(images: np.ndarray, sums: np.ndarray, gram: np.ndarray) -> dict[str, np.ndarray]:
    """`solve`, from the counts [C] and sums [C, D] of features by class, and their Gram matrix [D, D].

    The covariance is shrunk as if D further images had shown the same variance in every direction.
    """
    means, width = sums / np.maximum(images, 1)[:, None], len(gram)
    scatter, freedom = gram - means.T @ sums, (images - 1).clip(0).sum()
    # Images that are all alike leave only the rounding of the Gram matrix as their scatter.
    mean_variance = max(scatter.trace() / max(freedom, 1), 1e-3 * gram.trace() / max(images.sum(), 1), 1e-12) / width
    covariance = (scatter + width * mean_variance * np.eye(width)) / (freedom + width)
    deviation = np.sqrt(covariance.diagonal())
    return _head(images, means, deviation**2, covariance / np.outer(deviation, deviation))
