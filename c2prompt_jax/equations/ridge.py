"""The choice of ridge regression's regulariser, from summed statistics alone."""

import numpy as np

_CANDIDATES = np.logspace(-3, 3, 25)  # Times the Gram matrix's mean eigenvalue.


def choose_regulariser(eigenvalues: np.ndarray, sums: np.ndarray, images: float, squares: float | None = None) -> float:
    """By generalised cross-validation.

    `sums` [C, F] are Σyfᵀ in the Gram matrix's eigenbasis. `squares` is Σ‖y‖² over all that was summed, by default
    `images`. If the sums hold an image more than once, `images` counts it once: its copies add no degrees of freedom.
    """
    squares = images if squares is None else squares
    candidates = _CANDIDATES[:, None] * (eigenvalues.mean() or 1.0)
    shrunk = eigenvalues + candidates
    residual = squares - (np.square(sums).sum(0) * (shrunk + candidates) / np.square(shrunk)).sum(1)
    spare = (images - (eigenvalues / shrunk).sum(1)).clip(0)
    # Near interpolation both are small differences of float32 sums, and their ratio is noise.
    reliable = (residual > 1e-4 * squares) | (candidates[:, 0] == candidates.max())
    return float(candidates[np.where(reliable, residual / np.square(spare).clip(1e-30), np.inf).argmin(), 0])
