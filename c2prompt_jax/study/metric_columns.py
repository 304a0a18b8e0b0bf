"""The columns of the accuracy table: what each means, which way is better, and how it is read from a row's runs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from c2prompt_jax.base.text import find_name
from c2prompt_jax.study.groups import Benchmark
from c2prompt_jax.study.runs import Run

HIGHER, LOWER = 1, -1


class Column(NamedTuple):
    title: str
    meaning: str
    better: int
    read: Callable[[Run, str], float | None]  # From a run and a convention.
    metric: str | None = None  # Its key in `results.json`, if it is one of the metrics.


def _metric(key: str, meaning: str, better: int) -> Column:
    return Column(key.upper(), meaning, better, lambda run, convention: run.metric(key, convention), key)


def _task_known(run: Run) -> bool:
    return bool(run.results.get("task_known", True))


_AVERAGE = _metric("avg", "final average accuracy, the mean over tasks after the last phase", HIGHER)
_OTHERS = (
    _metric("aia", "average incremental accuracy, the mean over phases", HIGHER),
    _metric("fm", "forgetting measure, the drop from a task's best accuracy", LOWER),
    _metric("ft", "forward transfer, the gain over learning a task alone", HIGHER),
    _metric("bt", "backward transfer, the change in a task's accuracy after it has ended", HIGHER),
    _metric("ct", "combined transfer, forward and backward", HIGHER),
    _metric("fgt", "forgetting, the drop from the end of a task to the end of the run", LOWER),
    Column(
        "Avg, no task",
        "final average accuracy when the task is not given",
        HIGHER,
        lambda run, _: run.metric("avg", section="task_free") if _task_known(run) else None,
    ),
    Column(
        "Pooled",
        "accuracy over all tasks' images together",
        HIGHER,
        lambda run, _: None if _task_known(run) else run.results["pooled_accuracy"][-1],
    ),
    Column(
        "Held out",
        "accuracy on the domain or the sites that were never trained on",
        HIGHER,
        lambda run, _: (run.results.get("held_out") or {"accuracy": [None]})["accuracy"][-1],
    ),
    Column(
        "Within the task",
        "the same logits choose only among the classes of an image's task",
        HIGHER,
        lambda run, _: run.metric("avg", section="within_task"),
    ),
)
_AVERAGE_TITLES = "Avg", "FAA", "ACC"


def chosen_columns(names: Sequence[str]) -> list[Column]:
    """All of them if none is named. Any of the final average's three names will do in any scenario."""
    choices = [*(_AVERAGE for _ in _AVERAGE_TITLES), *_OTHERS]
    titles = [*_AVERAGE_TITLES, *(column.title for column in _OTHERS)]
    return list(dict.fromkeys(choices[find_name(name, titles, "column")] for name in names)) or [_AVERAGE, *_OTHERS]


def title_in(benchmark: Benchmark, column: Column) -> str:
    return benchmark.average_name if column is _AVERAGE else column.title
