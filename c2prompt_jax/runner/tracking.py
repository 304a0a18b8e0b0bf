"""Hands each round's figures to TensorBoard and to the user's callback."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.inference.scores import Score

Callback = Callable[[int, dict[str, float]], Any]


def check_tensorboard() -> None:
    if find_spec("tensorboardX") is None:
        raise C2PromptError("runtime.tensorboard needs an extra: pip install tensorboardX tensorboard.")


def scalars_of(entry: dict[str, Any], scores: dict[str, Score]) -> dict[str, float]:
    found = {name: entry[name] for name in ("loss", "seconds", "bytes_up", "bytes_down")}
    found |= {f"rule/{name}": value for name, value in entry["diagnostics"].items()}
    for name, score in scores.items():
        by_task = np.atleast_1d(np.array(score["accuracy"], float))
        found[f"{name}/accuracy"] = np.nanmean(by_task) if np.isfinite(by_task).any() else None
        found |= {f"{name}/{key}": value for key, value in score.get("novelty", {}).items()}
        found[f"{name}/attack_success"] = score.get("attack_success")
        if name != "held_out":
            found |= {f"{name}/task_{task}": accuracy for task, accuracy in enumerate(score["accuracy"])}
    return {name: float(value) for name, value in found.items() if isinstance(value, int | float)}


@contextmanager
def tracking(callback: Callback | None, tensorboard: Path | None, first_round: int) -> Iterator[Callback]:
    """Of several hosts, only the first reports. Curves from `first_round` on replace those of an interrupted run."""
    leads, writer = jax.process_index() == 0, None
    if tensorboard and leads:
        from tensorboardX import SummaryWriter

        writer = SummaryWriter(str(tensorboard), purge_step=first_round)

    def track(number: int, scalars: dict[str, float]) -> None:
        if writer:
            for name, value in scalars.items():
                writer.add_scalar(name, value, number)
            writer.flush()
        if callback and leads:
            callback(number, scalars)

    try:
        yield track
    finally:
        if writer:
            writer.close()
