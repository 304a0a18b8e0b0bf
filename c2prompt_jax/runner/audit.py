"""Membership attacks on a stored run: how well what the server saw tells a training image from an unused one."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import plain_failures
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.equations.detection import auroc, tpr_at_one_percent
from c2prompt_jax.equations.membership import gram_scores, mean_scores
from c2prompt_jax.methods.feature_statistics import GatheredStatistics
from c2prompt_jax.methods.mahalanobis import Gaussians
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Data
from c2prompt_jax.runner.recording import RecordedRounds, engine_of_stored_run
from c2prompt_jax.scenarios.plan import Holding, join
from c2prompt_jax.store.workdir import Workdir


@dataclass(frozen=True)
class Attack:
    """One attack's result, in percent. By chance, `auroc` is 50 and `tpr_at_1` is 1.

    Attributes:
        target: What the attacker saw.
        tpr_at_1: The training images that are found while at most 1 % of the unused ones are taken for such.
        images: How many training images were tried. There were as many unused ones, of the same classes.
    """

    target: str
    auroc: float
    tpr_at_1: float
    images: int


class _Candidates(NamedTuple):
    """Rows of the catalogue, whose classes are the same in both."""

    members: np.ndarray
    unused: np.ndarray


_Scores = tuple[np.ndarray, ...]  # Of the members, and of the unused images.


def audit(
    workdir: str | os.PathLike[str],
    round: int | None = None,
    *,
    data: Data = None,
    data_path: str | os.PathLike[str] | None = None,
) -> list[Attack]:
    """Attacks the class statistics that a run gathered, and the models that its clients sent in a recorded round.

    `round` is the round whose uploads are attacked: by default the last recorded one, or else the last played.
    The run's images are needed, as for `Recording`. The unused images are its test images.
    """
    folder = Workdir(workdir)
    engine = engine_of_stored_run(folder, data, data_path)
    with plain_failures():
        method, recorded = engine.server.method, folder.records.rounds()
        if not (latest := folder.checkpoints.restore(method.init())):
            raise C2PromptError(f"{folder.path} has no checkpoint yet. Run it for at least one round.")
        number = max(recorded, default=latest.rounds_done - 1) if round is None else round
        if number not in range(latest.rounds_done):
            raise C2PromptError(f"The round must be from 0 to {latest.rounds_done - 1}, but is {round!r}.")
        statistics = method.gathered_statistics(latest.state)
        if not (statistics or recorded):
            raise C2PromptError(
                f"{folder.path} has no class statistics and no recorded upload. Run it afresh with "
                "runtime.record_uploads=true. A method that tunes the whole model cannot be recorded, or audited."
            )
        auditor, attacks = _Auditor(engine), list[Attack]()
        if statistics:
            attacks += auditor.on_totals(statistics, (latest.rounds_done - 1) // engine.rounds_per_phase)
            if not engine.experiment.settings.privacy.is_on:
                attacks += auditor.on_clients_statistics(statistics, number // engine.rounds_per_phase)
        if recorded:
            attacks.append(auditor.on_models(RecordedRounds(folder, engine), number))
    return attacks


class _Auditor:
    """Half of each class's test images are the unused candidates. The other half is the attacker's reference."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._data = engine, engine.experiment.data
        self._labels, self._random = self._data.catalogue.labels, random_for(engine.federation.seed, "audit")
        tested = self._random.permutation(np.unique(join([task.test for task in self._data.plan.tasks])))
        self._reference = join([rows[1::2] for rows in self._data.catalogue.by_class(tested)])
        if len(self._reference) < 2:
            raise C2PromptError("An audit needs several test images of each class, and this run has too few.")

    def on_totals(self, statistics: GatheredStatistics, phase: int) -> Iterator[Attack]:
        plan = self._data.plan
        held = [each for each in plan.labelled_holdings if each.first_phase <= phase]
        by_task = [
            self._candidates(join([each.rows for each in held if each.task == task]), plan.tasks[task].test)
            for task in sorted({each.task for each in held})
        ]
        candidates = _Candidates(*map(join, zip(*by_task, strict=True)))
        by_name = self._attacks_on(statistics)(statistics, candidates)
        return (_attack(f"the server's {name}", [scores]) for name, scores in by_name.items())

    def on_clients_statistics(self, totals: GatheredStatistics, phase: int) -> Iterator[Attack]:
        """A client's statistics follow from its images, so they are computed again."""
        attack, by_client = self._attacks_on(totals), []
        for holding in self._holdings_in(phase):
            by_client.append(attack(self._statistics_of(holding.rows, totals), self._candidates_of(holding)))
        return (_attack(f"a client's {name}", [each[name] for each in by_client]) for name in by_client[0])

    def on_models(self, recorded: RecordedRounds, number: int) -> Attack:
        """The score is minus the loss of the model that the server would make from one client's upload alone."""
        models, scores = recorded.single_upload_models(number), []
        for holding in self._holdings_in(number // self._engine.rounds_per_phase):
            if model := models(holding.client):
                classes, of_kinds = self._data.plan.tasks[holding.task].classes, []
                for rows in self._candidates_of(holding):
                    logits = self._engine.evaluator.task_logits(model, holding.task, rows)
                    of_kinds.append(log_softmax(logits, 1)[self._labels[rows, None] == classes])
                scores.append(tuple(of_kinds))
        whose = "the noisy mean" if self._engine.experiment.settings.privacy.is_on else "a client's"
        return _attack(f"{whose} model of round {number}", scores)

    def _attacks_on(self, like: GatheredStatistics) -> Callable[[GatheredStatistics, _Candidates], dict[str, _Scores]]:
        own = self._statistics_of(self._reference, like._replace(gram=np.zeros(0)))
        return partial(self._scores, Gaussians.of(own._asdict()))

    def _scores(
        self, reference: Gaussians, statistics: GatheredStatistics, candidates: _Candidates
    ) -> dict[str, _Scores]:
        features, labels = (
            np.stack([self._features(rows, statistics) for rows in candidates]),
            self._labels[candidates[0]],
        )
        whitening, of_means = np.asarray(reference.whitening, float), np.zeros(features.shape[:2])
        for label in np.unique(labels):
            released = statistics.sums[label] / max(statistics.images[label], 1e-9) @ whitening
            of_class = features[:, labels == label] @ whitening
            of_means[:, labels == label] = mean_scores(of_class, released, np.asarray(reference.means[label], float))
        scores = {"class means": tuple(of_means)}
        if statistics.gram is not None:
            alike = self._features(self._reference[np.isin(self._labels[self._reference], labels)], statistics)
            scores["Gram matrix"] = tuple(gram_scores(features, statistics.gram, alike))
        return scores

    def _statistics_of(self, rows: np.ndarray, like: GatheredStatistics) -> GatheredStatistics:
        features, sums = self._features(rows, like), np.zeros(like.sums.shape)
        np.add.at(sums, self._labels[rows], features)
        gram = None if like.gram is None else features.T @ features
        return like._replace(sums=sums, images=np.bincount(self._labels[rows], minlength=len(sums)), gram=gram)

    def _features(self, rows: np.ndarray, statistics: GatheredStatistics) -> np.ndarray:
        if not len(rows):
            return np.zeros((0, statistics.sums.shape[1]))
        self._data.store.prepare({self._data.centre: rows})
        return np.asarray(statistics.features(self._engine.features.get(rows)[:, 0]), float)  # type: ignore[arg-type]

    def _holdings_in(self, phase: int) -> list[Holding]:
        held = [each for each in self._data.plan.labelled_holdings if each.first_phase <= phase <= each.last_phase]
        if not held:
            raise C2PromptError(f"No client has images in phase {phase}. Choose another round.")
        return held

    def _candidates_of(self, holding: Holding) -> _Candidates:
        return self._candidates(holding.rows, self._data.plan.tasks[holding.task].test)

    def _candidates(self, trained: np.ndarray, tested: np.ndarray) -> _Candidates:
        """Of one task, and as many of each class on both sides, so that neither domain nor class says anything."""
        sides = np.unique(trained), np.setdiff1d(tested, self._reference)
        pairs = list(
            zip(*(self._data.catalogue.by_class(self._random.permutation(rows)) for rows in sides), strict=True)
        )
        candidates = _Candidates(*(join([pair[side][: min(map(len, pair))] for pair in pairs]) for side in (0, 1)))
        self._data.store.prepare({self._data.centre: candidates.members})
        return candidates


def _attack(target: str, scores: list[_Scores]) -> Attack:
    members, unused = (np.concatenate([np.zeros(0), *(each[side] for each in scores)]) for side in (0, 1))
    if not len(members):
        raise C2PromptError(f"There is nothing to attack in {target}: no upload, or no test image of its classes.")
    return Attack(target, auroc(unused, members), tpr_at_one_percent(unused, members), len(members))
