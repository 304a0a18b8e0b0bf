"""The baselines do what they are for, on two tasks of three garments where plain fine-tuning forgets."""

from functools import cache

import numpy as np
import pytest
from scipy.special import rel_entr, softmax

import c2prompt_jax as c2
from tests.colours import colour_config
from tests.pictures import garments
from tests.toys import play, simulate

pytestmark = pytest.mark.slow

SEEDS = (0, 1, 2)
TUNED = {"method__encoder_learning_rate": 0.02}


def config_of(method, seed, **changes):
    return colour_config(method, seed=seed, scenario__max_train_per_class=24, **changes)


@cache
def forgetting(method, **changes):
    """The points that the first task loses, among all classes and within the task, as means over the seeds."""
    reports = [c2.run(config_of(method, seed, **changes), data=garments()).report for seed in SEEDS]
    among_all, within = np.mean(
        np.array([[each["accuracy"], each["within_task"]["accuracy"]] for each in reports], float), 0
    )
    assert min(within[0, 0], within[1, 1]) > 60, "It must also learn. A guess gives 33."
    return among_all[0, 0] - among_all[1, 0], within[0, 0] - within[1, 0]


def test_plain_fine_tuning_forgets():
    among_all, within = forgetting("fedavg", **TUNED)
    assert among_all > 45 and within > 10


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("ewc", TUNED | {"method__penalty_weight": 1e3}),
        ("lwf", TUNED),
        ("target", TUNED),
        ("lorm", TUNED),
        *((method, {}) for method in ("glfc", "fedweit", "hgp", "fed_mos", "stsa", "lora_lda")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_forgets_less_among_all_classes(method, changes):
    assert forgetting(method, **changes)[0] < forgetting("fedavg", **TUNED)[0] - 10


@pytest.mark.parametrize(("method", "changes"), [("pilora", TUNED), ("cfed", {}), ("fedspace", {})])
def test_it_forgets_less_within_the_task(method, changes):
    """These train new images against the old classes, with little or nothing to balance that."""
    assert forgetting(method, **changes)[1] < forgetting("fedavg", **TUNED)[1] - 10


@pytest.mark.parametrize(
    ("method", "with_it", "without"),
    [
        ("glfc", {}, {"method__replay_weight": 0, "method__distillation_weight": 0}),
        ("fedweit", {}, {"method__replay_weight": 0}),
        ("fedspace", {"method__prototype_weight": 1}, {"method__prototype_weight": 0}),
        ("hgp", {}, {"method__refit_epochs": 0}),
    ],
    ids=["glfc", "fedweit", "fedspace", "hgp"],
)
def test_where_the_backbone_is_frozen_it_is_the_replay_that_helps(method, with_it, without):
    assert forgetting(method, **with_it)[0] < forgetting(method, **without)[0] - 5


@pytest.mark.parametrize("seed", SEEDS)
def test_cfeds_reviewers_keep_the_old_classes_odds(seed):
    data = garments()

    def drift(reviewers):
        engine = simulate(config_of("cfed", seed, method__reviewers=reviewers), data=data)
        logits = [engine.model(play(engine, rounds)).logits(data.images[data.labels < 3], 0) for rounds in (2, 4)]
        return rel_entr(*softmax(logits, axis=-1)).sum(1).mean()

    assert drift(2) < drift(0) / 2
