"""Ridge regression onto one-hot labels from summed statistics, and RanPAC's random ReLU layer before it."""

from typing import Annotated

import jax
import numpy as np

from c2prompt_jax.base.arrays import Array, einsum
from c2prompt_jax.base.schema import Constraint
from c2prompt_jax.equations.ridge import choose_regulariser
from c2prompt_jax.methods.markers import Drawn
from c2prompt_jax.methods.parts.solved import gram_noise_level
from c2prompt_jax.scenarios.repeats import NO_REPEATS, Repeats

_PRIVATE_SHARE = 0.1  # Of the Gram matrix's mean eigenvalue.

RandomFeatures = Annotated[int, Constraint(lambda count: 0 <= count <= 16_384, "from 0 to 16384")]


def random_projection(width: int, count: int) -> Drawn:
    return Drawn(0, "random features", (width, count))


def project(projection: Array, features: Array) -> Array:
    return jax.nn.relu(einsum("bd,df->bf", features, projection))


def solve_ridge(
    statistics: dict[str, np.ndarray], regulariser: float | None, repeats: Repeats = NO_REPEATS
) -> dict[str, np.ndarray]:
    """The head over the real classes. Without a `regulariser`, it is chosen by cross-validation."""
    eigenvalues, basis = np.linalg.eigh(statistics["gram"])
    eigenvalues, sums = eigenvalues.clip(0), statistics["sums"] @ basis
    if "noise_variance" in statistics:  # Cross-validation would take the noise for signal.
        regulariser = regulariser or _PRIVATE_SHARE * eigenvalues.mean() + gram_noise_level(statistics)
    images = statistics["images"].sum()
    regulariser = regulariser or choose_regulariser(
        eigenvalues, sums, images * repeats.distinct_share_of_first(images), images
    )
    return {"weight": sums / (eigenvalues + regulariser) @ basis.T, "bias": np.zeros(len(sums))}
