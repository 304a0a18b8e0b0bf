"""Ridge regression onto one-hot labels from summed statistics, and RanPAC's random ReLU layer before it."""

from typing import Annotated

import jax
import numpy as np

from c2prompt_jax.base.arrays import Array, PyTree, einsum
from c2prompt_jax.base.schema import Constraint
from c2prompt_jax.methods.markers import Drawn, Symmetric
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.parts.solved import class_sums

RandomFeatures = Annotated[int, Constraint(lambda count: 0 <= count <= 16_384, "from 0 to 16384")]

_CANDIDATES = np.logspace(-3, 3, 25)  # Times the Gram matrix's mean eigenvalue.


def random_projection(width: int, count: int) -> Drawn:
    return Drawn(0, "random features", (width, count))


def project(projection: Array, features: Array) -> Array:
    return jax.nn.relu(einsum("bd,df->bf", features, projection))


def sums_and_gram(features: Array, class_count: int, batch: Batch) -> PyTree:
    features = features * batch.mask[:, None]
    return {**class_sums(features, class_count, batch), "gram": Symmetric(einsum("bf,bg->fg", features, features))}


def solve_ridge(statistics: dict[str, np.ndarray], regulariser: float | None) -> dict[str, np.ndarray]:
    """The head over the real classes. Without a `regulariser`, it is chosen by cross-validation."""
    eigenvalues, basis = np.linalg.eigh(statistics["gram"])
    eigenvalues, sums = eigenvalues.clip(0), statistics["sums"] @ basis
    regulariser = regulariser or choose_regulariser(eigenvalues, sums, statistics["images"].sum())
    return {"weight": sums / (eigenvalues + regulariser) @ basis.T, "bias": np.zeros(len(sums))}


def choose_regulariser(eigenvalues: np.ndarray, sums: np.ndarray, images: float) -> float:
    """By generalised cross-validation, which needs only the statistics. `sums` [C, F] are in the eigenbasis."""
    candidates = _CANDIDATES[:, None] * (eigenvalues.mean() or 1.0)
    shrunk = eigenvalues + candidates
    residual = images - (np.square(sums).sum(0) * (shrunk + candidates) / np.square(shrunk)).sum(1)
    spare = images - (eigenvalues / shrunk).sum(1)
    # Near interpolation both are small differences of float32 sums, and their ratio is noise.
    reliable = (residual > 1e-4 * images) | (candidates[:, 0] == candidates.max())
    return float(candidates[np.where(reliable, residual / np.square(spare).clip(1e-30), np.inf).argmin(), 0])
