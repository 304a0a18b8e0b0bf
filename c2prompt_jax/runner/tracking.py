"""Hands each round's figures to TensorBoard, to Weights & Biases and to the user's callback."""

import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.settings import RuntimeSettings, Settings
from c2prompt_jax.base.storage import atomically
from c2prompt_jax.config import experiment_fields
from c2prompt_jax.inference.scores import Score

Callback = Callable[[int, dict[str, float]], Any]


def check_trackers(runtime: RuntimeSettings) -> None:
    if runtime.tensorboard and find_spec("tensorboardX") is None:
        raise C2PromptError("runtime.tensorboard needs an extra: pip install tensorboardX tensorboard.")
    if runtime.wandb and find_spec("wandb") is None:
        raise C2PromptError("runtime.wandb needs an extra: pip install wandb.")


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
def tracking(
    callback: Callback | None, settings: Settings, workdir: Path | None, first_round: int
) -> Iterator[Callback]:
    """Of several hosts, only the first reports."""
    with ExitStack() as stack:
        listeners: list[Callback] = []
        if jax.process_index() == 0:
            if workdir and settings.runtime.tensorboard:
                listeners.append(stack.enter_context(_tensorboard(workdir / "tensorboard", first_round)))
            if workdir and settings.runtime.wandb:
                listeners.append(stack.enter_context(_wandb(settings, workdir)))
            listeners += [callback] if callback else []

        def track(number: int, scalars: dict[str, float]) -> None:
            for listener in listeners:
                listener(number, scalars)

        yield track


@contextmanager
def _tensorboard(folder: Path, first_round: int) -> Iterator[Callback]:
    """Curves from `first_round` on replace those of an interrupted run."""
    from tensorboardX import SummaryWriter

    # Files are named by the second, so without a suffix a quick resume would overwrite the earlier curves.
    with SummaryWriter(str(folder), purge_step=first_round, filename_suffix=f".{time.time_ns()}") as writer:

        def write(number: int, scalars: dict[str, float]) -> None:
            for name, value in scalars.items():
                writer.add_scalar(name, value, number)
            writer.flush()

        yield write


@contextmanager
def _wandb(settings: Settings, workdir: Path) -> Iterator[Callback]:
    """A resumed run goes on as the same run there. The runs of one folder, such as a sweep's, form a group."""
    import wandb

    if not (id_file := workdir / "wandb/run-id").exists():
        with atomically(id_file) as partial:
            partial.write_text(uuid.uuid4().hex)
    names = {"name": workdir.name, "group": workdir.parent.name or None, "job_type": settings.method.name}
    try:
        run = wandb.init(
            project=settings.runtime.wandb,
            id=id_file.read_text().strip(),
            resume="allow",
            reinit="create_new",  # Any run that the caller has open stays theirs.
            dir=workdir,
            config=experiment_fields(settings.to_dict()),
            settings=wandb.Settings(console="off", silent=settings.runtime.quiet),
            **names,
        )
    except wandb.Error as error:
        raise C2PromptError(
            f"Weights & Biases cannot start: {first_line(error)} Run `wandb login`, or set WANDB_MODE=offline."
        ) from error
    with run:
        run.define_metric("*", step_metric="round")
        yield lambda number, scalars: run.log({"round": number, **scalars})
