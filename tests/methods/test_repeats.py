"""An image that several clients have counts once in cross-validation. Checked against the images without repeats."""

import numpy as np
import pytest

from c2prompt_jax.equations.drift import fit_small_drift
from c2prompt_jax.equations.ridge import choose_regulariser
from c2prompt_jax.methods.parts.ridge_regression import solve_ridge
from c2prompt_jax.scenarios.repeats import NO_REPEATS, Repeats
from tests.colours import colour_config, colours
from tests.methods.test_lora_lda import paired, sums_of
from tests.toys import assert_agree, play, simulate


def repeats_of(rows):
    share = len(set(rows)) / len(rows)
    return Repeats((len(rows),), (share,), (share,))


def sharing(method, **changes):
    return simulate(colour_config(method, "overlapping", scenario__slicing="by_phase", **changes), data=colours())


def rows_of(simulation, chosen):
    return [row for holding in simulation.experiment.data.plan.holdings if chosen(holding) for row in holding.rows]


@pytest.mark.parametrize("width", [10, 38, 90])
def test_three_copies_of_every_image_give_the_head_and_the_drift_of_one(width):
    random = np.random.default_rng(width)
    labels, rows = np.arange(40) % 4, np.arange(120) % 40
    old = random.normal(size=(4, width))[labels] + 2 * random.normal(size=(40, width))
    new = old + np.tanh(old) + random.normal(size=old.shape)
    head = solve_ridge(sums_of(old[rows], labels[rows], 4), None, repeats_of(rows))
    assert_agree(head, solve_ridge(sums_of(old, labels, 4), None), 1e-8)
    assert_agree(fit_small_drift(paired(old[rows], new[rows]), 1 / 3), fit_small_drift(paired(old, new)), 1e-8)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("width", [190, 230])
def test_some_repeated_images_cost_little_accuracy_with_about_as_many_features_as_images(width, seed):
    random = np.random.default_rng(seed)
    labels, rows = np.arange(2200) % 5, np.r_[0:200, 0:100]
    features = 0.25 * random.normal(size=(5, width))[labels] + random.normal(size=(2200, width))

    def accuracy(rows, repeats):
        head = solve_ridge(sums_of(features[rows], labels[rows], 5), None, repeats)
        return np.mean((features[200:] @ head["weight"].T).argmax(1) == labels[200:])

    without_repeats = accuracy(np.arange(200), NO_REPEATS)
    assert accuracy(rows, repeats_of(rows)) > without_repeats - 0.05
    assert accuracy(rows, NO_REPEATS) < without_repeats - 0.15


@pytest.mark.parametrize("seed", range(5))
def test_the_shares_are_those_of_the_plans_images(seed):
    simulation = sharing("ridge", seed=seed, scenario__phases=4)
    repeats = simulation.federation.repeats
    for phase in range(4):
        arrived = rows_of(simulation, lambda holding, phase=phase: holding.first_phase <= phase)
        held = rows_of(simulation, lambda holding, phase=phase: holding.first_phase <= phase <= holding.last_phase)
        assert repeats.distinct_share_of_first(len(arrived)) == len(set(arrived)) / len(arrived) < 1
        assert repeats.distinct_share_in(phase) == len(set(held)) / len(held)


@pytest.mark.parametrize(
    ("method", "changes"),
    [("ridge", {}), ("ridge", {"federation__mode": "central"}), ("stsa", {}), ("fedema", {}), ("lora_lda", {})],
)
def test_a_run_cross_validates_on_the_distinct_images(method, changes, monkeypatch):
    counted = []

    def spy(eigenvalues, sums, images, squares):
        counted.append(images)
        return choose_regulariser(eigenvalues, sums, images, squares)

    for module in "methods.parts.ridge_regression", "equations.drift":
        monkeypatch.setattr(f"c2prompt_jax.{module}.choose_regulariser", spy)
    simulation = sharing(method, **changes)
    play(simulation, simulation.timeline.rounds_per_phase)
    rows = rows_of(simulation, lambda holding: holding.first_phase == 0)
    intercept = method == "lora_lda"
    assert len(set(rows)) < len(rows)
    assert counted == pytest.approx([len(set(rows)) - intercept])


def test_repeats_are_not_stored_and_a_client_alone_has_none():
    timeline = sharing("ridge").timeline
    assert timeline.repeats != NO_REPEATS
    assert "repeats" not in timeline.to_dict()
    assert timeline.of_client(0).repeats == NO_REPEATS


def test_a_private_run_does_not_tell_the_server_of_repeats():
    data = sharing("ridge", privacy__epsilon=3.0, privacy__unit="client").experiment.data
    assert data.held_timeline.repeats != NO_REPEATS
    assert data.timeline.repeats == NO_REPEATS
