"""`lora_lda`'s head and its correction of drift, against SciPy, scikit-learn and sums over the images themselves."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.linear_model import Ridge

from c2prompt_jax.equations import discriminant
from c2prompt_jax.equations.drift import PairedSums, fit_small_drift
from tests.colours import SCENARIOS, colour_config, colours
from tests.toys import assert_agree, assert_identical, clients_of, play, simulate, watching_updates


def sums_of(features, labels, classes):
    membership = np.eye(classes)[labels]
    return {"images": membership.sum(0), "sums": membership.T @ features, "gram": features.T @ features}


def paired(old, new):
    return PairedSums(np.array(len(old)), old.sum(0), new.sum(0), old.T @ old, old.T @ new, new.T @ new)


@pytest.mark.parametrize("seed", range(3))
def test_the_head_gives_the_log_likelihoods_of_gaussians_with_one_shrunk_covariance(seed):
    random = np.random.default_rng(seed)
    labels = np.r_[0:3, random.integers(0, 3, 37)]
    features = 9 + random.normal(size=(3, 5))[labels] + random.normal(size=(40, 5)) @ random.normal(size=(5, 5))
    means = np.array([features[labels == label].mean(0) for label in range(3)])
    within = np.cov((features - means[labels]).T, ddof=3)
    covariance = (37 * within + 5 * within.diagonal().mean() * np.eye(5)) / 42
    expected = np.stack([multivariate_normal(mean, covariance).logpdf(features) for mean in means], 1)
    head = discriminant.of_sums(**sums_of(features, labels, 4))
    logits = (features @ head["weight"].T + head["bias"])[:, :3]
    assert_agree(logits - logits[:, :1], expected - expected[:, :1], 1e-9)


@pytest.mark.parametrize("copies", [1, 7])
def test_classes_without_any_spread_are_told_apart_from_float32_sums(copies):
    means = (20 + np.random.default_rng(0).normal(size=(3, 64))).astype(np.float32)
    labels = np.arange(3).repeat(copies)
    sums = {name: np.float32(total).astype(float) for name, total in sums_of(means[labels], labels, 3).items()}
    head = discriminant.of_sums(**sums)
    assert (means @ head["weight"].T + head["bias"]).argmax(1).tolist() == [0, 1, 2]


def test_a_head_without_images_is_finite():
    head = discriminant.of_sums(np.zeros(3), np.zeros((3, 5)), np.zeros((5, 5)))
    assert not any(rows.any() for rows in head.values())


@pytest.mark.parametrize("seed", range(3))
def test_an_affine_drift_moves_other_classes_sums_to_where_their_images_go(seed):
    random = np.random.default_rng(seed)
    matrix, offset = np.eye(5) + 0.3 * random.normal(size=(5, 5)), random.normal(size=5)
    held, labels = random.normal(size=(60, 5)), np.arange(21) % 3
    past = 2 * random.normal(size=(3, 5))[labels] + random.normal(size=(21, 5))
    moved = fit_small_drift(paired(held, held @ matrix + offset)).sums(sums_of(past, labels, 3))
    assert_agree(moved, sums_of(past @ matrix + offset, labels, 3), 0.02)


def test_a_drift_is_ridge_regression_of_the_change_and_leaves_unseen_directions_alone(monkeypatch):
    monkeypatch.setattr("c2prompt_jax.equations.drift.choose_regulariser", lambda *sums: 2.0)
    random = np.random.default_rng(0)
    old, tested = random.normal(size=(11, 5)) * [1, 1, 1, 1, 0], random.normal(size=(3, 5))
    new = old + np.tanh(old @ random.normal(size=(5, 5)))
    drift = fit_small_drift(paired(old, new))
    assert_agree(drift.means(tested), tested + Ridge(2.0).fit(old, new - old).predict(tested), 1e-9)
    assert_agree(drift.matrix[4], np.eye(5)[4], 1e-9)


def engine_of(scenario="class_incremental", **changes):
    return simulate(colour_config("lora_lda", scenario, **changes), data=colours())


def measured(engine, lora, holdings):
    """The statistics of the holdings' images under a LoRA, without the engine's requests."""
    data, method = engine.experiment.data, engine.server.method
    rows = np.concatenate([holding.rows for holding in holdings])
    pixels = data.store.load(rows, data.centre, (8, 8)) / np.float32(255)
    features = method.encoder.of_pixels(engine.federation.backbone, lora, pixels)
    return sums_of(np.asarray(features, float), data.catalogue.labels[rows], 6)


def total_of(state):
    return jax.tree.map(np.add, state.held, state.past)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_every_image_counts_once_and_those_at_hand_are_measured_exactly(scenario):
    engine = engine_of(scenario, method__correct_drift=False)
    holdings, state, expected = engine.experiment.data.plan.holdings, engine.init(), []
    for number in range(engine.rounds):
        state, now = engine.round(state)[0], engine.timeline.round(number)
        if now.in_phase:
            gone, staying = (now.holding_ids[now.active & each] for each in (now.leaving, ~now.leaving))
            expected += [measured(engine, state.method.lora, [holdings[index]]) for index in gone]
            held = [measured(engine, state.method.lora, [holdings[index]]) for index in staying]
            assert_agree(total_of(state.method), jax.tree.map(lambda *parts: sum(parts), *expected, *held))
    assert total_of(state.method)["images"].sum() == sum(len(holding.rows) for holding in holdings)


def test_the_correction_brings_past_means_nearer_to_those_of_their_images():
    def error(corrects):
        engine = engine_of(method__correct_drift=corrects, method__head_scale=0.1)
        state = play(engine, 4).method
        exact = measured(engine, state.lora, engine.experiment.data.plan.holdings)
        return np.linalg.norm(total_of(state)["sums"] - exact["sums"])

    assert error(True) < 0.8 * error(False)


def test_without_the_correction_clients_send_nothing_about_their_earlier_features():
    def uploaded(corrects):
        engine = engine_of(method__correct_drift=corrects)
        return engine.round(play(engine, 1))[1].summary["bytes_up"]

    engine = engine_of()
    width, senders = engine.federation.width, engine.timeline.round(1).active.sum()
    gram, products, sums, count = width * (width + 1) // 2, width * width, 2 * width, 1
    assert uploaded(True) - uploaded(False) == 4 * senders * (gram + products + sums + count)


def test_the_rate_falls_with_the_share_of_the_images_that_are_at_hand():
    def updates(exponent):
        one_step = {"train__optimizer": "sgd", "train__epochs": 1, "train__batch_size": 99}
        engine = engine_of(method__rate_exponent=exponent, method__head_scale=0.1, **one_step)
        with watching_updates() as found:
            play(engine, 3)
        return [each["value"]["up"] for each in found]

    steady, falling = updates(0), updates(2)
    assert_identical(falling[:2], steady[:2])
    assert np.abs(steady[2]).max() > 0
    assert_agree(falling[2], steady[2] / 4, 1e-3)  # The two tasks have as many images.


def test_a_phase_that_ends_without_its_test_still_keeps_its_classes():
    engine = engine_of()
    state = play(engine, 1)
    method, now, clients = engine.server.method, engine.timeline.round(1), clients_of(engine, state)
    tested = method.before_testing(state.method, now, clients)
    assert_identical(method.end_phase(state.method, now, clients), tested)
    assert_identical(method.end_phase(tested, now, clients), tested)
    assert tested.past["images"].sum() == 36 and not tested.held["images"].any()
    assert_identical(replace(tested, measured_lora=tested.lora), tested)
