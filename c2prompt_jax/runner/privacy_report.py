"""The guarantee of a private run, as its results state it."""

from typing import Any

from c2prompt_jax.federation.privacy.accounting import epsilon_of
from c2prompt_jax.runner.experiment import Experiment

_NOT_COVERED = "Test and validation figures, and timings, are outside the guarantee."


def privacy_report(experiment: Experiment) -> dict[str, Any] | None:
    """It covers the whole run, and the runs that it continues."""
    settings = experiment.settings.privacy
    if not settings.is_on:
        return None
    releases = [
        {"round": number, "content": each.content}
        | {name: getattr(each, name) for name in ("bound", "noise_multiplier", "noise_std", "sample_rate")}
        for each in experiment.releases
        for number in each.rounds
    ]
    return {
        "epsilon": epsilon_of(experiment.releases, settings, experiment.data.timeline),
        "delta": settings.delta,
        "unit": settings.unit,
        "releases": releases,
        "not_covered": _NOT_COVERED,
    }
