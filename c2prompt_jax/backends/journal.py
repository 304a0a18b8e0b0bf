"""The losses, seconds and bytes of a round, as they come."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from c2prompt_jax.methods.interface import TRAINING, Round


@dataclass
class Journal:
    """What happened in one round."""

    on_progress: Callable[[str, float], None] = lambda purpose, share: None
    bytes_up: int = 0
    bytes_down: int = 0
    losses: list[dict[str, Any]] = field(default_factory=list)  # One entry for each purpose and client.
    seconds: dict[str, float] = field(default_factory=dict)  # Of the clients' work, by purpose.

    def summary(self) -> dict[str, Any]:
        losses = [loss for entry in self.losses if entry["purpose"] == TRAINING for loss in entry["loss"]]
        return {
            "loss": float(np.mean(losses)) if losses else None,
            "seconds_by_purpose": self.seconds,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
        }


class Ledger:
    """The part of `methods.interface.Clients` that needs no images."""

    def __init__(self, now: Round, journal: Journal) -> None:
        self._now, self._journal = now, journal

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        count = int(self._taking_part(who).sum())
        self._journal.bytes_up += count * int(up)
        self._journal.bytes_down += count * int(down)

    def _taking_part(self, who: np.ndarray | None) -> np.ndarray:
        return self._now.active if who is None else who & self._now.active
