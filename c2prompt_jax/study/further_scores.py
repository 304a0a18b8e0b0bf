"""The scores that only some experiments have, as they are read from a run's results."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

Results = dict[str, Any]


class FurtherScore(NamedTuple):
    title: str
    legend: str
    read: Callable[[Results], float | None]
    needs: str | None = None  # A key of the results that must be true in some run, if every run has this score.

    def applies(self, results: Results) -> bool:
        return bool(results.get(self.needs)) if self.needs else self.read(results) is not None


def _of_clients(name: str, results: Results) -> float | None:
    return (results.get("client_accuracy") or {}).get(name)


def _of_novelty(name: str, results: Results) -> float | None:
    known = [phase[name] for phase in results.get("novelty") or () if phase and phase[name] is not None]
    return float(np.mean(known)) if known else None


def _attack_success(results: Results) -> float | None:
    return (results.get("attack_success") or [None])[-1]


def _of_continuation(earlier: bool, results: Results) -> float | None:
    origin, config = results["provenance"].get("origin"), results["config"]
    if not origin or config["origin"]["round"] is not None:
        return None
    starts = np.array([task["first_phase"] for task in results["tasks"]]) * config["scenario"]["rounds_per_phase"]
    accuracy = np.array(results["accuracy"][-1], float)[(starts < origin["round"]) == earlier]
    return float(accuracy.mean()) if np.isfinite(accuracy).all() else None


_CLIENTS = "A client is scored on its own label distribution, with its own model if it has one."
_NOVELTY = (
    "AUROC and FPR95 are means over the phases that leave unknown images. "
    "FPR95 is the share of known images that are flagged when 95 % of the unknown ones are."
)
_ATTACK = "Attack success is the share of stamped test images of other classes that get the attackers' class."
_CONTINUATION = "Earlier tasks are those of the run that was continued."

FURTHER_SCORES = (
    FurtherScore("Mean client", _CLIENTS, partial(_of_clients, "mean"), needs="personal_models"),
    FurtherScore("Worst client", _CLIENTS, partial(_of_clients, "worst"), needs="personal_models"),
    FurtherScore("AUROC", _NOVELTY, partial(_of_novelty, "auroc")),
    FurtherScore("FPR95", _NOVELTY, partial(_of_novelty, "fpr95")),
    FurtherScore("Attack success", _ATTACK, _attack_success),
    FurtherScore("Earlier tasks", _CONTINUATION, partial(_of_continuation, True)),
    FurtherScore("New tasks", _CONTINUATION, partial(_of_continuation, False)),
)
