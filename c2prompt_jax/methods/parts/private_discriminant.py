"""The solved head of `c2prompt_plus` by itself, from the noisy statistics of a private run."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.equations import discriminant
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods.parts.solved import Solved, State, class_counts, gram_noise_level


class PrivateDiscriminant(Solved):
    private_statistics = ("images", "sums", "gram")
    gather = Solved.gather_privately

    @classmethod
    def refuse_conflicts(cls, settings: Any) -> None:
        if chosen := [name for name in ("lcdc", "cpa", "train_heads") if getattr(settings, name)]:
            raise C2PromptError(
                f"In a private run {settings.name} is its solved head, and trains nothing. Unset method.{chosen[0]}."
            )

    def init(self) -> State:
        width = self.federation.width
        return self.blank(width, gram=jnp.zeros((width, width)))

    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The noise makes the scatter's small eigenvalues meaningless, so they are raised to its level."""
        images = class_counts(statistics)
        means = statistics["sums"] / images[:, None]
        eigenvalues, basis = np.linalg.eigh(statistics["gram"] - means.T @ statistics["sums"])
        scatter = basis * eigenvalues.clip(gram_noise_level(statistics)) @ basis.T
        variance, correlation = (
            scatter.diagonal() / images.sum(),
            discriminant.shrunk_correlation(scatter, self.settings.shrinkage),
        )
        moments: Any = means, None, images
        solved = discriminant.solve(Moments(*moments), variance, correlation)
        return {name: self.settings.head_scale / len(variance) * rows for name, rows in solved.items()}
