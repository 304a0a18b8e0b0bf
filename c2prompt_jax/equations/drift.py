"""An affine map from one backbone's features to another's, fitted to sums, and what it does to class statistics."""

from typing import NamedTuple

import numpy as np

from c2prompt_jax.equations.ridge import choose_regulariser


class PairedSums(NamedTuple):
    """Over images, of the old features f [F] and the new ones g [G]."""

    images: np.ndarray
    old: np.ndarray
    new: np.ndarray
    old_old: np.ndarray  # Σffᵀ
    old_new: np.ndarray  # Σfgᵀ
    new_new: np.ndarray  # Σggᵀ


class Drift(NamedTuple):
    """g ≈ f @ matrix + offset."""

    matrix: np.ndarray  # [F, G]
    offset: np.ndarray  # [G]
    residual: np.ndarray  # [G, G] the covariance of what that misses, on images that it was not fitted to

    def means(self, old: np.ndarray) -> np.ndarray:
        return np.asarray(np.asarray(old, float) @ self.matrix + self.offset)

    def scatter(self, old: np.ndarray, images: float) -> np.ndarray:
        """From the scatter [F, F] of so many images about their means."""
        return np.asarray(self.matrix.T @ np.asarray(old, float) @ self.matrix + images * self.residual)

    def sums(self, old: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From `images` [C], `sums` [C, F] and any `gram` [F, F], by class."""
        images = np.asarray(old["images"], float)
        means = np.asarray(old["sums"], float) / np.maximum(images, 1)[:, None]
        new = {"images": images, "sums": images[:, None] * self.means(means)}
        if "gram" in old:
            within = self.scatter(old["gram"] - means.T * images @ means, images.sum())
            new["gram"] = within + self.means(means).T @ new["sums"]
        return new


def fit_drift(sums: PairedSums, regulariser: float | None = None, distinct_share: float = 1.0) -> Drift:
    """Ridge regression with an intercept. Without a `regulariser`, it is chosen by cross-validation."""
    count = float(sums.images)
    old_mean, new_mean = sums.old / count, sums.new / count
    old_old = sums.old_old - np.outer(sums.old, old_mean)
    old_new = sums.old_new - np.outer(sums.old, new_mean)
    new_new = sums.new_new - np.outer(sums.new, new_mean)
    eigenvalues, basis = np.linalg.eigh(old_old)
    eigenvalues, projected = eigenvalues.clip(0), basis.T @ old_new
    distinct = count * distinct_share
    regulariser = regulariser or choose_regulariser(eigenvalues, projected.T, distinct - 1, float(new_new.trace()))
    matrix = basis @ (projected / (eigenvalues + regulariser)[:, None])
    missed = new_new - matrix.T @ old_new - old_new.T @ matrix + matrix.T @ old_old @ matrix
    spare = max(distinct - 1 - (eigenvalues / (eigenvalues + regulariser)).sum(), 1)
    return Drift(matrix, new_mean - old_mean @ matrix, missed * distinct * distinct_share / spare**2)


def fit_small_drift(sums: PairedSums, distinct_share: float = 1.0) -> Drift:
    """For features of one width that have changed little: it regresses g - f, and so shrinks towards no change."""
    old_change = sums.old_new - sums.old_old
    change_change = sums.new_new - sums.old_new.T - old_change
    of_change = sums._replace(new=sums.new - sums.old, old_new=old_change, new_new=change_change)
    drift = fit_drift(of_change, distinct_share=distinct_share)
    return drift._replace(matrix=drift.matrix + np.eye(len(drift.matrix)))
