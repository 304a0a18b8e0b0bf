"""The paper's equations, against NumPy in float64 and cases worked by hand."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import c2prompt_jax as c2
from c2prompt_jax.aggregation import Uploads, class_aware, class_aware_weights, mix
from c2prompt_jax.equations import distributions, losses, prompts, relations
from tests.toys import ROOT, assert_agree, assert_identical

SEEDS = range(5)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("offset", [0, 1000])
def test_merged_statistics_are_those_of_the_pooled_samples(seed, offset):
    random = np.random.default_rng(seed)
    counts = random.choice([0, 1, 2, 17], (5, 3))
    counts[:2] = [[0, 1, 9], [4, 1, 0]]
    parts = [[offset + random.normal(client, 2, (count, 7)) for count in row] for client, row in enumerate(counts)]
    means, variances = (
        np.array([[statistic(part, axis=0) if len(part) else np.full(7, np.nan) for part in row] for row in parts])
        for statistic in (np.mean, np.var)
    )
    pooled = [np.concatenate(column) for column in zip(*parts, strict=True)]
    expected = np.array([part.mean(0) for part in pooled]), np.array([part.var(0) for part in pooled])
    assert_agree(c2.distributions.merge(means, variances, counts), expected)


def test_a_class_that_nobody_has_gets_zeros():
    assert not np.any(c2.distributions.merge(np.ones((2, 1, 3)), np.ones((2, 1, 3)), np.zeros((2, 1))))


def test_the_server_merges_uploads_by_real_class():
    random = np.random.default_rng(0)
    features, labels = random.normal(5, 1, (2, 30, 7)), random.integers(0, 3, (2, 30))
    classes = np.array([[4, 1, 0, 0], [1, 2, 4, 0]])  # The last column is padding.
    uploads = jax.vmap(distributions.moments_of)(features, np.eye(4)[labels])
    merged = distributions.absorb(
        distributions.Moments(jnp.zeros((5, 7)), jnp.zeros((5, 7)), jnp.zeros(5)), uploads, classes
    )
    real = np.take_along_axis(classes, labels, axis=1)
    for label in (0, 1, 2, 4):
        members = features[real == label]
        assert_agree([part[label] for part in merged], [members.mean(0), members.var(0), len(members)])


def test_variances_are_floored_and_pooled():
    moments = distributions.Moments(np.zeros((3, 2)), np.array([[0.0, 4], [0, 0], [2, 0]]), np.array([3.0, 1, 9]))
    assert_agree(distributions.usable_variance(moments, 2, 0.01, 1e-4), np.array([[0.02, 4], [1.5, 1], [2, 0.01]]))


@pytest.mark.parametrize("seed", SEEDS)
def test_class_aware_weights(seed):
    random = np.random.default_rng(seed)
    histograms, active, order = random.normal(size=(9, 4)), random.random(9) < 0.6, random.permutation(9)
    assert_agree(class_aware_weights(histograms, 0.7), softmax(histograms @ histograms.T / 0.7, axis=1))

    histograms[~active] = np.nan
    weights = np.asarray(class_aware_weights(histograms, 0.7, active))
    assert weights.sum(1) == pytest.approx(1, abs=1e-6)
    assert (weights[~active] == np.eye(9)[~active]).all()
    assert not weights[active][:, ~active].any()
    assert_agree(weights[active][:, active], softmax(histograms[active] @ histograms[active].T / 0.7, axis=1))
    assert_agree(class_aware_weights(histograms[order], 0.7, active[order]), weights[order][:, order])


def test_extreme_temperatures():
    histograms = 1e4 * np.eye(3)
    assert_agree(class_aware_weights(histograms, 1e-35), np.eye(3))
    assert_agree(class_aware_weights(histograms, 1e30), np.full((3, 3), 1 / 3))
    with pytest.raises(c2.C2PromptError, match="tau must be above 0"):
        class_aware_weights(histograms, 0)


def test_mix_acts_on_the_leading_axis_of_every_leaf():
    random = np.random.default_rng(0)
    weights, tree = random.random((3, 3)), {"a": random.random((3, 5, 2)), "b": [random.random(3)]}
    assert_agree(mix(weights, tree), jax.tree.map(lambda leaf: np.tensordot(weights, leaf, 1), tree))


@pytest.mark.parametrize("normalise", [True, False])
def test_class_aware_aggregation_block_by_block(normalise):
    random = np.random.default_rng(0)
    counts, active = random.integers(0, 4, (4, 7)), np.array([True, False, True, True])
    histograms = random.normal(size=(4, 2, 3, 7)) * counts[:, None, None] / 3
    slots = {"K": random.normal(size=(4, 2, 3, 6)), "P": random.normal(size=(4, 2, 3, 5, 6))}
    uploads = jax.tree.map(jnp.asarray, Uploads(slots, slots, histograms, counts, active, np.arange(4), 0))
    found, _, summaries = class_aware(0.5, "unit" if normalise else "none", parts="P,K").update(uploads, None, None)

    expected, diagonals = jax.tree.map(np.copy, slots), []
    for block in range(2):
        rows = histograms[active, block]
        if normalise:
            rows = rows / np.maximum(counts[active, None], 1)
            rows /= np.linalg.norm(rows, axis=-1, keepdims=True)
        weights = softmax(rows.reshape(9, 7) @ rows.reshape(9, 7).T / 0.5, axis=1)
        diagonals.append(weights.diagonal())
        for name, leaf in slots.items():
            expected[name][active, block] = (weights @ leaf[active, block].reshape(9, -1)).reshape(
                leaf[active, block].shape
            )
    assert_agree(found, expected)
    assert summaries["self_weight"] == pytest.approx(np.mean(diagonals), abs=1e-5)


def test_losses_ignore_masked_classes():
    random = np.random.default_rng(0)
    student, teacher, labels = random.normal(size=(3, 5)), random.normal(size=(3, 5)), np.array([0, 3, 1])
    classes = np.array([True, True, True, True, False])
    assert_agree(losses.cross_entropy(student, labels, classes), -log_softmax(student[:, :4], axis=1)[range(3), labels])
    others = [
        [log_softmax(np.delete(row[:4], label) / 3) for row, label in zip(z, labels, strict=True)]
        for z in (student, teacher)
    ]
    expected = [9 * np.sum(np.exp(log_t) * (log_t - log_s)) for log_s, log_t in zip(*others, strict=True)]
    assert_agree(losses.distillation(student, teacher, labels, classes, 3.0), np.array(expected))
    assert losses.compensation(np.array([[1.0, 4]]), np.array([[0.0, 0]]), np.array([[0.5, 4]])).item() == 3


def test_one_class_distils_nothing_and_stays_finite():
    def loss(logits):
        return losses.distillation(logits, -logits, np.array([0]), np.array([True, False, False]), 3.0).sum()

    assert not np.any(jnp.append(*jax.value_and_grad(loss)(jnp.array([[1.0, 2, 3]]))))


def test_new_slots_are_orthonormal_to_earlier_ones_while_there_is_room():
    random, pool = np.random.default_rng(0), prompts.empty_pool(5, 2, 3, 4, 10)
    noise, trained = ({name: random.normal(size=leaf.shape) for name, leaf in pool.items()} for _ in range(2))
    pool = prompts.add_slots(trained, noise, np.array([False, True, True, True, False]))
    keys, values = np.asarray(pool["K"][:, 1]), np.asarray(pool["P"][:4, 1]).reshape(12, 40)
    assert_agree(keys[[0, 4]], trained["K"][[0, 4], 1])
    assert keys[1:3].reshape(6, 10) @ keys[:3].reshape(9, 10).T == pytest.approx(np.eye(9)[3:], abs=1e-5)
    assert keys[3] @ keys[3].T == pytest.approx(np.eye(3), abs=1e-5)
    assert values[3:] @ values.T == pytest.approx(np.eye(12)[3:], abs=1e-5)


def drawn_beside(earlier, stable=True):
    """The third slot's keys [N, D], drawn after two slots whose keys are `earlier` [2 N, D]."""
    pool = np.concatenate([earlier, np.zeros((3, 17))]).reshape(3, 1, 3, 17).astype(np.float32)
    noise = np.random.default_rng(1).normal(size=pool.shape)
    return np.asarray(prompts.add_slots({"K": pool}, {"K": noise}, np.arange(3) == 2, stable)["K"][2, 0])


def mixed_components(rounding):
    """Six components that span two directions, as aggregation leaves them, with the rounding of that seed."""
    random = np.random.default_rng(0)
    exact = random.dirichlet(np.ones(2), 6) @ random.normal(size=(2, 17))
    return exact * (1 + 1e-7 * np.random.default_rng(rounding).normal(size=exact.shape))


def test_rounding_in_dependent_components_does_not_change_a_new_slot():
    drawn = drawn_beside(mixed_components(rounding=2))
    assert_agree(drawn_beside(mixed_components(rounding=3)), drawn, 1e-5)
    assert drawn @ drawn.T == pytest.approx(np.eye(3), abs=1e-5)
    assert drawn @ mixed_components(rounding=2).T == pytest.approx(np.zeros((3, 6)), abs=1e-5)


def test_rounding_in_dependent_components_changes_the_first_releases_draw():
    first, second = (drawn_beside(mixed_components(rounding), stable=False) for rounding in (2, 3))
    assert np.abs(first - second).max() > 0.1


def test_beside_independent_components_a_slot_is_drawn_as_in_the_first_release():
    earlier = np.random.default_rng(0).normal(size=(6, 17))
    assert_identical(drawn_beside(earlier), drawn_beside(earlier, stable=False))


def test_nothing_factorises_on_the_device():
    """Two batched LAPACK calls at once deadlock a two-core CPU, too rarely for a test to provoke it."""
    sources = {file.name: file.read_text() for file in (ROOT / "c2prompt_jax").rglob("*.py")}
    assert [name for name, text in sources.items() if re.search(r"(jnp|lax|jax\.scipy)\.linalg", text)] == []


def test_fewer_started_tasks_than_selected_gives_finite_gradients():
    pool = jax.tree.map(lambda leaf: leaf.at[0].set(1.0), prompts.empty_pool(4, 2, 3, 5, 6))
    mixture = jax.tree.map(
        lambda leaf: leaf[0], prompts.select_mixtures(jnp.eye(4), np.array([0]), np.arange(4) < 1, 3, 3)
    )

    def total(change):
        return prompts.compose(jnp.ones((7, 6)), prompts.selected_slots(pool, mixture, change), mixture.weight)[
            0
        ].mean()

    value, gradient = jax.value_and_grad(total)(jax.tree.map(lambda leaf: 0 * leaf[0], pool))
    assert mixture.weight.tolist() == [1, 0, 0]
    assert value == pytest.approx(3)
    assert all(np.isfinite(leaf).all() for leaf in gradient.values())


def test_opposite_tasks_are_unrelated():
    signatures = np.array([1.0, -1.0]).reshape(2, 1, 1, 1, 1) * np.ones((2, 3, 1, 2, 4))
    assert_agree(relations.task_relations(signatures, np.ones((2, 2), bool), 30.0), np.eye(2))


def test_relations_of_the_released_code():
    covered = np.array([[True, False, False], [True, True, True], [True, True, True]])
    signatures = np.random.default_rng(0).normal(1, 1, (3, 5, 2, 3, 4)) * covered[:, None, None, :, None]
    similarities = np.zeros((3, 3))
    for first, second in np.ndindex(3, 3):
        a, b = (signatures[task][:, :, covered[first] & covered[second]].reshape(5, -1) for task in (first, second))
        similarities[first, second] = np.mean((a * b).sum(0) / np.linalg.norm(a, axis=0) / np.linalg.norm(b, axis=0))
    expected = similarities**0.9 / (similarities**0.9).sum(1, keepdims=True)
    assert_agree(relations.positional_task_relations(signatures, covered, 0.9), expected)


def test_metrics_by_hand():
    accuracy = [[80, 60, None], [70, 66, 90], [75, 62, 93]]
    reference = [[74, 50, None], [None, 56, 80], [None, None, 85]]
    defined = c2.metrics.summarize(accuracy, [0, 0, 1], [0, 1, 2], reference)
    assert defined == pytest.approx(
        {"avg": 230 / 3, "aia": 74, "fm": (4 / 3 + 2) / 3, "ft": 8, "bt": -3, "ct": 5, "acc": 230 / 3, "fgt": 4.5}
    )
    published = c2.metrics.summarize(accuracy, [0, 0, 1], [0, 1, 2], reference, "published")
    assert [published[name] for name in ("ft", "bt", "ct")] == pytest.approx([35 / 3, -7.25, 35 / 3 - 7.25 * 2 / 3])


def test_a_metric_without_inputs_is_none():
    metrics = c2.metrics.summarize([[50.0]], [0], [0], convention="published")
    assert [name for name, value in metrics.items() if value is None] == ["ft", "bt", "ct", "fgt"]
    with pytest.raises(c2.C2PromptError, match="shapes"):
        c2.metrics.summarize([[50.0]], [0, 0], [0])
