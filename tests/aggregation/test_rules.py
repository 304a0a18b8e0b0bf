"""The built-in rules and combinators, against NumPy in float64 and cases worked by hand."""

from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax
from scipy.stats import trim_mean

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from tests.toys import assert_agree, assert_identical

ACTIVE = np.array([True, True, False, True, True, True, True, True])


def uploads_of(seed=0):
    return c2.testing.example_uploads(8, seed)._replace(active=jnp.asarray(ACTIVE))


def result(rule, uploads, state=None):
    """The active clients' P, the state and the diagnostics."""
    merged, state, diagnostics = jax.jit(lambda *given: rules.apply(rule, *given))(uploads, state)
    return np.asarray(merged.prompts["P"])[np.asarray(uploads.active)], state, diagnostics


def sent(uploads, field="prompts"):
    return np.asarray(getattr(uploads, field)["P"], float)[ACTIVE]


def flat(tree):
    return np.hstack([np.asarray(tree[name], float).reshape(8, -1) for name in "AKP"])[ACTIVE]


def mean_of(uploads, values):
    return np.average(values, axis=0, weights=np.asarray(uploads.class_counts).sum(1)[ACTIVE])


def to_all(value):
    return np.broadcast_to(value, (7, *value.shape))


def numbers(values, previous=None):
    """Uploads whose P is one row of numbers for each client."""
    values = jnp.asarray(values, float).reshape(len(values), -1)
    start = jnp.zeros_like(values) if previous is None else jnp.asarray(previous, float).reshape(values.shape)
    return c2.testing.example_uploads(len(values))._replace(prompts={"P": values}, previous={"P": start})


@pytest.mark.parametrize("seed", range(3))
def test_means_and_medians(seed):
    uploads = uploads_of(seed)
    assert_identical(result(rules.keep_own(), uploads)[0], sent(uploads))
    assert_agree(result(rules.fedavg(), uploads)[0], to_all(mean_of(uploads, sent(uploads))))
    assert_agree(result(rules.server_optimizer(optax.sgd(1.0)), uploads)[0], to_all(mean_of(uploads, sent(uploads))))
    assert_agree(result(rules.median(), uploads)[0], to_all(np.median(sent(uploads), axis=0)))
    assert_agree(result(rules.trimmed_mean(0.3), uploads)[0], to_all(trim_mean(sent(uploads), 0.3)))


def test_median_and_krum_by_hand():
    assert result(rules.median(), numbers([1, 2, 4, 100]))[0].ravel().tolist() == [3] * 4
    # With one faulty client of five, a score is over two neighbours: 10, 5, 13, 52 and about 18,000.
    uploads = numbers([0, 1, 3, 7, 100])
    assert result(rules.krum(faulty=1), uploads)[0].ravel().tolist() == [1] * 5
    merged, _, diagnostics = result(rules.krum(faulty=1, keep=2), uploads)
    assert (merged[0, 0], diagnostics["kept"].tolist()) == (0.5, [True, True, False, False, False])


@pytest.mark.parametrize("name", ["fedavgm", "fedadam", "fedyogi"])
def test_server_optimisers_over_three_rounds(name):
    state, first, second = None, 0.0, 0.0
    if name == "fedyogi":
        first = second = 1e-6
    for step in (1, 2, 3):
        uploads = uploads_of(step)
        found, state, _ = result(getattr(rules, name)(learning_rate=0.5), uploads, state)
        change = mean_of(uploads, sent(uploads, "updates"))
        if name == "fedavgm":
            move = first = 0.9 * first + change
        else:
            first = 0.9 * first + 0.1 * change
            second += 0.01 * (change**2 - second if name == "fedadam" else -np.sign(second - change**2) * change**2)
            move = first / (1 - 0.9**step) / (np.sqrt(second / (1 - 0.99**step)) + 1e-3)
        assert_agree(found, to_all(mean_of(uploads, sent(uploads, "previous")) + 0.5 * move), 1e-3)


def test_the_limits_of_the_class_aware_rule():
    uploads = uploads_of()
    everything = sent(uploads).mean((0, 2), keepdims=True)
    assert_agree(result(rules.class_aware(1e9), uploads)[0], np.broadcast_to(everything, sent(uploads).shape))
    assert_identical(result(rules.class_aware(1e-9), uploads)[0], sent(uploads))


def test_class_aware_with_means_neighbours_and_some_parts():
    uploads = uploads_of()
    merged, _, _ = rules.apply(rules.class_aware(0.7, "means", neighbours=4, parts="p"), uploads)
    means = (np.asarray(uploads.histograms, float) / np.maximum(uploads.class_counts, 1)[:, None, None])[ACTIVE]
    for block in range(2):
        scores = means[:, block].reshape(21, 9) @ means[:, block].reshape(21, 9).T / 0.7
        weights = softmax(np.where(scores >= np.sort(scores)[:, [-4]], scores, -np.inf), axis=1)
        assert_agree(sent(merged)[:, block].reshape(21, -1), weights @ sent(uploads)[:, block].reshape(21, -1))
    assert_identical(merged.prompts["K"][ACTIVE], uploads.prompts["K"][ACTIVE])


@pytest.mark.parametrize("compare", ["prompts", "updates"])
def test_attention(compare):
    uploads = uploads_of()
    rows = flat(getattr(uploads, compare))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    expected = np.tensordot(softmax(rows @ rows.T / 0.4, axis=1), sent(uploads), 1)
    assert_agree(result(rules.attention(0.4, compare), uploads)[0], expected)


def test_matching_against_every_permutation():
    uploads = uploads_of()
    whole = np.concatenate([np.asarray(uploads.prompts[name], float).reshape(8, 2, 3, -1) for name in "AKP"], -1)[
        ACTIVE
    ]
    expected = np.zeros(sent(uploads).shape)
    for client, block in np.ndindex(7, 2):
        orders = [
            min(
                map(list, permutations(range(3))),
                key=lambda order, o=other: np.square(o[order] - whole[client, block]).sum(),
            )
            for other in whole[:, block]
        ]
        expected[client, block] = mean_of(
            uploads, [p[order] for p, order in zip(sent(uploads)[:, block], orders, strict=True)]
        )
    assert_agree(result(rules.matched(), uploads)[0], expected)


def test_fisher_by_hand():
    uploads = numbers([[1, 1, 1], [5, 5, 5]])._replace(class_counts=jnp.array([[1], [3]]))
    uploads = uploads._replace(statistics={"fisher": {"P": jnp.array([[3.0, 0, 0], [1, 2, 0]])}})
    assert_agree(result(rules.fisher(), uploads)[0], np.array([[2, 5, 4]] * 2))


def test_clipping_by_hand():
    found, _, diagnostics = result(rules.clip(1), numbers([[4, 5], [1.1, 1], [3e30, 4e30]], np.ones((3, 2))))
    assert_agree((found, diagnostics["clipped"]), (np.array([[1.6, 1.8], [1.1, 1], [1.6, 1.8]]), 2 / 3))


def test_noise_is_gaussian_and_independent():
    uploads = numbers(np.zeros((2, 20_000)))
    noise = result(rules.chain(rules.add_noise(0.3), rules.add_noise(0.4)), uploads)[0]
    assert (noise.mean(), noise.std(), np.corrcoef(noise)[0, 1]) == pytest.approx((0, 0.5, 0), abs=0.02)


def test_quantisation():
    assert_agree(result(rules.quantise(2, stochastic=False), numbers([[0, 0.4, 1.6, 3]]))[0], np.array([[0, 0, 2, 3]]))
    rounded = result(rules.quantise(1), numbers([[0, 1, *[0.3] * 20_000]]))[0]
    assert (set(rounded.ravel()), rounded.mean()) == ({0, 1}, pytest.approx(0.3, abs=0.01))


def test_only_what_is_quantised_before_the_server_is_sent_smaller():
    quantise, fedavg = rules.quantise(4), rules.fedavg()
    assert rules.chain(rules.chain(rules.clip(1), rules.proximal()), rules.chain(quantise, fedavg)).bits(0) == 4
    assert rules.chain(fedavg, quantise).bits(0) == rules.blend(rules.chain(quantise, fedavg)).bits(0) == 32
    assert [rules.schedule({0: fedavg, 2: quantise}).bits(number) for number in (1, 2)] == [32, 4]


def test_chain_and_blend_by_hand():
    uploads = numbers([0, 1, 9])

    def doubled(uploads):
        return {"P": 2 * uploads.prompts["P"]}

    assert result(rules.chain(rules.clip(0.5), doubled, rules.median()), uploads)[0].ravel().tolist() == [1, 1, 1]
    assert result(rules.blend(rules.median(), 0.25), uploads)[0].ravel().tolist() == [0.75, 1, 3]
    fading = rules.blend(rules.median(), optax.linear_schedule(1, 0, 4))
    assert result(fading, uploads._replace(round=jnp.asarray(3)))[0].ravel().tolist() == [0.75, 1, 3]


def test_a_schedule_advances_only_the_rule_that_is_due():
    def update(uploads, calls, key):
        return {"P": uploads.prompts["P"] + calls}, calls + 1, {"calls": calls}

    rule, state, seen = rules.schedule({2: rules.Rule(lambda uploads: 10, update), 0: rules.median()}), None, []
    for number in range(4):
        found, state, diagnostics = result(rule, numbers([0, 1, 9])._replace(round=jnp.asarray(number)), state)
        seen.append((found[0, 0], float(diagnostics["calls"])))
    np.testing.assert_equal(seen, [(1, np.nan), (1, np.nan), (10, 10), (11, 11)])


def test_a_rule_can_take_in_the_heads():
    uploads = uploads_of()
    merged, _, _ = rules.apply(rules.with_heads(rules.median()), uploads)
    assert_agree(merged.heads["bias"][0], np.median(uploads.heads["bias"][ACTIVE], axis=0))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rules.class_aware(tau=0), "class_aware's tau must be above 0"),
        (lambda: rules.trimmed_mean(0.5), "below 0.5"),
        (lambda: rules.blend(rules.fedavg(), 2), "blend's own must be from 0 to 1"),
        (lambda: rules.quantise(0), "from 1 to 16"),
        (lambda: rules.chain(rules.fedavg), r"Write fedavg\(\)"),
        (lambda: rules.schedule({1: rules.fedavg()}), "starting at 0"),
        (lambda: rules.apply(rules.matched(), numbers([1, 2])), "block, component"),
    ],
)
def test_a_misuse_is_named(make, message):
    with pytest.raises(c2.C2PromptError, match=message):
        make()
