"""The figures of a run as they are stored: its history in every checkpoint, and `results.json` at its end."""

from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.inference.scores import Score

FORMAT = 1


@dataclass
class History:
    """What has been measured so far."""

    scores: list[dict[str, Score]] = field(default_factory=list)  # By phase.
    rounds: list[dict[str, Any]] = field(default_factory=list)
    seconds: dict[str, float] = field(default_factory=dict)
    log_bytes: int = 0  # The length of `losses.jsonl`.
    weights: Any = None  # The mixing weights that the rule reported in the latest round.

    def spent(self, activity: str, seconds: float) -> None:
        self.seconds[activity] = self.seconds.get(activity, 0.0) + seconds


def plain(tree: PyTree) -> Any:
    """Arrays as the numbers and lists of JSON, with None for what is not finite."""
    return jax.tree.map(lambda leaf: np.ma.masked_invalid(np.asarray(leaf)[None]).tolist()[0], tree)


def rounded(matrix: Any) -> Any:
    return plain(np.asarray(matrix, float).round(5))
