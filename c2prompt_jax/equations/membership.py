"""Scores that are higher for an image that went into a statistic."""

import numpy as np


def mean_scores(features: np.ndarray, released_mean: np.ndarray, reference_mean: np.ndarray) -> np.ndarray:
    """How far each feature [..., F] lies from the reference mean, towards the released one. All are whitened.

    This is the attack of Homer et al. (2008), scaled so that the scores of different classes are comparable.
    """
    direction = released_mean - reference_mean
    return np.asarray((features - reference_mean) @ direction / max(float(np.linalg.norm(direction)), 1e-30))


def gram_scores(features: np.ndarray, gram: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """−fᵀ(G + λI)⁻¹f. Where G sums fewer images than it has rows, this ranks by the distance from its range.

    λ is tiny, unless negative eigenvalues show that G is noisy. The scores are scaled so that 1 % of the
    `reference` features exceed −1, which makes those of different matrices comparable.
    """
    eigenvalues, basis = np.linalg.eigh(gram)
    floor = max(1e-5 * np.abs(eigenvalues).mean(), -eigenvalues.min(), 1e-30)
    own, usual = ((np.square(each @ basis) / (eigenvalues.clip(0) + floor)).sum(-1) for each in (features, reference))
    return np.asarray(-own / (np.quantile(usual, 0.01) if len(usual) else 1))
