"""The clients of a private run. The server learns the planned noisy sums, and every other request is refused."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

import jax
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import PrivacySettings
from c2prompt_jax.federation.privacy.accounting import Releases
from c2prompt_jax.methods.feature_statistics import UnitStatistics
from c2prompt_jax.methods.markers import ByClass, Symmetric, unmarked
from c2prompt_jax.methods.requests import (
    Backend,
    Evaluate,
    Minimise,
    Pool,
    Reply,
    Request,
    Send,
    Trained,
    is_averaged,
    is_training,
)
from c2prompt_jax.scenarios.timeline import Timeline


def clipped(tree: PyTree, bound: float) -> PyTree:
    """Shortened to the Euclidean length `bound`, over all leaves. If that length is not finite, it becomes zero."""
    length = np.sqrt(sum(np.square(leaf, dtype=float).sum() for leaf in jax.tree.leaves(tree)))
    if not np.isfinite(length):
        return jax.tree.map(np.zeros_like, tree)
    return jax.tree.map(lambda leaf: np.asarray(leaf) * float(bound / max(length, bound)), tree)


@dataclass(frozen=True)
class WithPrivacy:
    """Requests come with the public plan's round, and go on with the clients' own.

    Attributes:
        held: The timeline with the clients' real counts, which no other code of the server is given.
        released: The rounds whose sum has been released. This adds to it.
        random: Seeded by the operating system, and never stored. It draws the noise and the Poisson sample.
    """

    backend: Backend
    settings: PrivacySettings
    releases: Releases
    held: Timeline
    released: set[int]
    random: np.random.Generator = field(default_factory=np.random.default_rng)

    def answer(self, request: Request) -> Reply:
        if isinstance(request, Evaluate):
            return self._without_client_scores(request)
        if isinstance(request, Send) and request.keep is None:  # Nothing comes back.
            return self.backend.answer(request)._replace(answered=request.who)
        statistics = _unit_statistics_of(request)
        if request.now.number in self.released and (is_training(request) or statistics):
            raise C2PromptError(
                f"A private run releases one sum in a round, and round {request.now.number} has had its own. "
                "It cannot be played again, nor can a method train twice in it."
            )
        if request.now.number not in self.releases.rounds:
            _refuse(request)
        if isinstance(request, Pool) and statistics and list(statistics.names) == self.releases.statistics:
            values = self._noisy_statistics(request, statistics)
        elif isinstance(request, Minimise) and is_training(request) and not self.releases.statistics:
            values = self._noisy_training(request)
        else:
            _refuse(request)
        self.released.add(request.now.number)
        return Reply(values, request.who)

    def _ask(self, request: Request, who: np.ndarray) -> PyTree:
        now = self.held.round(request.now.number)
        return self.backend.answer(replace(request, now=now, who=who & now.active)).values

    def _noise(self, like: np.ndarray) -> np.ndarray:
        return self.random.normal(0, self.releases.noise_std, np.shape(like))

    def _without_client_scores(self, request: Evaluate) -> Reply:
        """A client's accuracy is weighted by its training counts."""
        reply = self.backend.answer(request)
        for score in reply.values.scores.values():
            if "client_accuracy" in score:
                score["client_accuracy"] = None
        return reply

    def _noisy_statistics(self, request: Pool, statistics: UnitStatistics) -> PyTree:
        limit = partial(clipped, bound=self.releases.bound) if self.settings.unit == "client" else None
        request = replace(request, function=Partial(UnitStatistics.of, statistics), augment=False, limit=limit)
        total = unmarked(self._ask(request, request.who & request.now.joining))
        # Which classes the tasks have is public, and the other classes' rows are zero whatever the images are.
        classes = sorted(
            {label for task in request.now.task_ids[request.who] for label in self.held.tasks[task].classes}
        )
        variance, has_noise = self.releases.noise_std**2, np.isin(np.arange(statistics.class_count), classes)
        noisy: dict[str, PyTree] = {"noise_variance": np.array(variance), "count_variance": variance * has_noise}
        for name in statistics.names:
            exact = np.array(total[name], float)
            if name == "gram":
                noise = self._noise(exact)
                noisy[name] = Symmetric(exact + (noise + noise.T) / 2)
            else:
                exact[classes] += self._noise(exact[classes])
                noisy[name] = ByClass(exact)
        return noisy

    def _noisy_training(self, request: Minimise) -> Trained:
        """DP-FedAvg (McMahan et al., ICLR 2018), among the clients of each task. Each seems to have sent the mean."""
        if request.summarise or request.weigh:
            _refuse(request, "a summary of each trained model")
        sampled = request.who & (self.random.uniform(size=len(request.who)) < self.releases.sample_rate)
        clipping = {"update_weights": sampled * 1.0, "weigh": partial(_clipped_update, self.releases.bound)}
        trained = self._ask(replace(request, **clipping) if is_averaged(request) else request, sampled)
        if jax.tree.leaves(trained.tally):
            _refuse(request, "a tally of their training")
        no_losses = jax.numpy.zeros(len(request.who))
        if request.update_weights is not None:
            mean, weight = self._noisy_mean(trained.params, request.who), request.update_weights[request.who].sum()
            return Trained(jax.tree.map(lambda leaf: (weight * leaf).astype(np.float32), mean), None, no_losses)

        params, ends = jax.tree.map(np.array, (request.params, trained.params))
        for task in np.unique(request.now.task_ids[request.who]):
            group = request.who & (request.now.task_ids == task)
            start = _shared_start(params, group)
            total = jax.tree.map(np.zeros_like, start)
            for client in np.flatnonzero(group & sampled):
                update = jax.tree.map(np.subtract, take(ends, client), start)
                total = jax.tree.map(np.add, total, clipped(update, self.releases.bound))
            for leaf, change in zip(*map(jax.tree.leaves, (params, self._noisy_mean(total, group))), strict=True):
                leaf[group] += change
        return Trained(params, None, no_losses)

    def _noisy_mean(self, total: PyTree, group: np.ndarray) -> PyTree:
        """It divides by the expected number of clients, since the real one is secret."""
        expected = self.releases.sample_rate * group.sum()
        return jax.tree.map(lambda leaf: (leaf + self._noise(leaf)) / expected, total)


def _unit_statistics_of(request: Request) -> UnitStatistics | None:
    if isinstance(request, Pool) and request.function.func is UnitStatistics.of:
        statistics: UnitStatistics = request.function.args[0]
        return statistics
    return None


def _clipped_update(bound: float, tally: PyTree, update: PyTree) -> PyTree:
    return clipped(update, bound)


def _shared_start(params: PyTree, group: np.ndarray) -> PyTree:
    if any((leaf[group] != leaf[group][:1]).any() for leaf in jax.tree.leaves(params)):
        raise C2PromptError(
            "A private run averages the updates of a task's clients, so they must start from the same model, and "
            "under this method they do not. Use one that averages, such as fed_lora."
        )
    return jax.tree.map(lambda leaf: leaf[group.argmax()].astype(float), params)


def _refuse(request: Request, what: str | None = None) -> NoReturn:
    raise C2PromptError(
        f"This run asks the clients for {what or repr(request.purpose)}, which privacy.epsilon does not account for. "
        "A private run can use ncm, ridge, c2prompt_plus, or a method that only averages, such as fed_lora."
    )
