"""The losses, seconds and bytes of a round, as they come."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from c2prompt_jax.methods.requests import TRAINING, Request


@dataclass
class Journal:
    """What happened in one round."""

    on_progress: Callable[[str, float], None] = lambda purpose, share: None
    bytes_up: int = 0
    bytes_down: int = 0
    losses: list[dict[str, Any]] = field(default_factory=list)  # One entry for each purpose and client.
    seconds: dict[str, float] = field(default_factory=dict)  # Of the clients' work, by purpose.

    def spent(self, purpose: str, seconds: float) -> None:
        self.seconds[purpose] = self.seconds.get(purpose, 0) + seconds

    def log(self, request: Request, client: int, terms: dict[str, np.ndarray]) -> float:
        """Records a client's losses by step, and returns the mean of their sum."""
        total = np.sum(list(terms.values()), axis=0)
        by_step = {
            name: [float(f"{value:.6g}") for value in values] for name, values in {"loss": total, **terms}.items()
        }
        where = {"round": request.now.number, "purpose": request.purpose, "client": client}
        self.losses.append({**where, "task": int(request.now.task_ids[client]), **by_step})
        return float(total.mean())

    def summary(self) -> dict[str, Any]:
        losses = [loss for entry in self.losses if entry["purpose"] == TRAINING for loss in entry["loss"]]
        return {
            "loss": float(np.mean(losses)) if losses else None,
            "seconds_by_purpose": self.seconds,
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
        }
