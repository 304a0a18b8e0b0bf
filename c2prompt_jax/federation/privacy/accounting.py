"""Plans a run's noisy releases, and has `dp-accounting` calibrate and compose them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import library_logs_from
from c2prompt_jax.base.settings import PrivacySettings
from c2prompt_jax.scenarios.timeline import Timeline

_NOISE_MULTIPLIERS = 1e-3, 1e8  # The range that is searched.
_USABLE_SHARE = 0.999  # Past this, what is left of a budget is only the tolerance of an earlier calibration.


@dataclass(frozen=True)
class Releases:
    """The noisy sums that the server learns in one run, one in each of `rounds`. The field names are stored."""

    statistics: list[str]  # The class statistics in a sum. With none, it is a sum of trained updates.
    rounds: list[int]
    bound: float  # The furthest that one unit can move a sum.
    sample_rate: float
    noise_multiplier: float = 0.0

    @property
    def content(self) -> str:
        return "class statistics" if self.statistics else "updates"

    @property
    def noise_std(self) -> float:
        return self.noise_multiplier * self.bound


def require_accountant() -> None:
    if find_spec("dp_accounting") is None:
        raise C2PromptError('privacy.epsilon needs an extra: pip install "dp-accounting>=0.6,<0.7".')


def plan_releases(
    settings: PrivacySettings,
    statistics: Sequence[str],
    timeline: Timeline,
    earlier: Sequence[Releases] = (),
    first_round: int = 0,
) -> Releases:
    """With the least noise that keeps these and the `earlier` releases together within `settings.epsilon`."""
    assert settings.epsilon is not None
    step = timeline.rounds_per_phase
    starts = [timeline.round(number) for number in range(first_round, timeline.rounds, step)]
    if statistics:
        rounds = [now.number for now in starts if now.joining.any()]
    else:
        rounds = [now.number + offset for now in starts if now.active.any() for offset in range(step)]
    # One image adds a vector of length at most 1 to each statistic.
    bound = len(statistics) ** 0.5 if settings.unit == "image" else settings.clip_norm
    planned = Releases(list(statistics), rounds, bound, settings.sample_rate)
    exposures = _exposures([*earlier, planned], settings, timeline)
    exposed = exposures[exposures[:, -1] > 0]
    spent, spent_on_exposed = (_epsilon(earlier, each[:, :-1], settings.delta) for each in (exposures, exposed))
    if spent > settings.epsilon or spent_on_exposed > _USABLE_SHARE * settings.epsilon:
        raise C2PromptError(
            f"The runs that this one continues have spent ε = {spent:.3g}, and privacy.epsilon is "
            f"{settings.epsilon:g}. That is the budget of them all together, so raise it."
        )
    needed = max(_calibrate([*earlier, planned], counts, settings) for counts in exposed)
    return replace(planned, noise_multiplier=needed)


def epsilon_of(releases: Sequence[Releases], settings: PrivacySettings, timeline: Timeline) -> float:
    """For the unit that enters the most of them."""
    return _epsilon(releases, _exposures(releases, settings, timeline), settings.delta)


def _exposures(releases: Sequence[Releases], settings: PrivacySettings, timeline: Timeline) -> np.ndarray:
    """How many of each run's releases a unit can enter, [kind of unit, run].

    An image enters those in which its client starts a task with its class. Another run may give it to another client.
    """
    if settings.unit == "client":
        return np.array([[len(each.rounds) for each in releases]])
    by_run = []
    for each in releases:
        counts = np.zeros((timeline.clients, len(timeline.class_names)), np.int16)
        for now in map(timeline.round, each.rounds):
            for client in np.flatnonzero(now.joining):
                counts[client, timeline.tasks[now.task_ids[client]].classes] += 1
        by_run.append(counts.max(0))
    return np.unique(np.transpose(by_run), axis=0)


def _epsilon(releases: Sequence[Releases], exposures: np.ndarray, delta: float) -> float:
    with _library() as library:
        composed = (library.rdp.RdpAccountant().compose(_event(library, releases, counts)) for counts in exposures)
        return max(float(accountant.get_epsilon(delta)) for accountant in composed)


def _calibrate(releases: list[Releases], counts: np.ndarray, settings: PrivacySettings) -> float:
    """The noise multiplier of the last run's releases."""
    with _library() as library:

        def event(multiplier: float) -> Any:
            return _event(library, [*releases[:-1], replace(releases[-1], noise_multiplier=multiplier)], counts)

        interval = library.ExplicitBracketInterval(*_NOISE_MULTIPLIERS)
        return float(
            library.calibrate_dp_mechanism(library.rdp.RdpAccountant, event, settings.epsilon, settings.delta, interval)
        )


def _event(library: Any, releases: Sequence[Releases], counts: np.ndarray) -> Any:
    events = []
    for each, count in zip(releases, counts.tolist(), strict=True):
        if count:
            sampled = library.PoissonSampledDpEvent(each.sample_rate, library.GaussianDpEvent(each.noise_multiplier))
            events.append(library.SelfComposedDpEvent(sampled, count))
    return library.ComposedDpEvent(events)


@contextmanager
def _library() -> Iterator[Any]:
    """It warns of every Rényi order that it leaves out, which can only make its bound looser."""
    import dp_accounting

    with library_logs_from(logging.ERROR):
        yield dp_accounting
