"""Generalization Adjustment and MixStyle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from c2prompt_jax.federation.mixstyle import Style, restyled, style_of
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, assert_updates_agree, play_for_updates

DOMAINS = {"scenario": "domains", "scenario__groups": 3, "train__optimizer": "sgd", "train__epochs": 2}


def test_without_a_step_the_average_is_unweighted():
    rule, uploads = rules.generalization_adjustment(0.0), c2.testing.example_uploads()
    sums = {"own": uploads.losses, "average": 3 * uploads.losses**2, "progress": 0.5 * uploads.images}
    uploads, state = uploads._replace(statistics={"gap": sums}), None
    for _ in range(2):
        result, state, _ = rules.apply(rule, uploads, state)
    for found, sent in (result.prompts["P"], uploads.prompts["P"]), (result.heads["bias"], uploads.heads["bias"]):
        assert_agree(found[3], np.mean(sent, 0))


def test_the_weights_follow_the_gaps_between_the_average_and_each_clients_own_model():
    engine = engine_of("linear", rules.generalization_adjustment(0.6), scenario__rounds_per_phase=3)

    def loss(head, client):
        _, queries, labels = images_of(engine, client)
        logits = queries @ np.asarray(head["weight"], float).T + head["bias"]
        return -log_softmax(logits, 1)[np.arange(len(labels)), labels].mean()

    state, weights, logs = engine.init(), np.full(3, 1 / 3), []
    for number in range(4):
        state, log = engine.round(state)
        if number in (1, 2):
            gaps = [
                np.subtract(
                    *(
                        loss(jax.tree.map(lambda leaf, k=k: leaf[k], heads), k)
                        for heads in (log.uploads.previous, logs[-1].uploads.prompts)
                    )
                )
                for k in range(3)
            ]
            weights = (weights + 0.6 * (1 - number / 3) / 3 * np.divide(gaps, np.abs(gaps).max())).clip(0, 1)
            weights /= weights.sum()
        assert_agree(np.array(log.summary["diagnostics"]["shares"]), weights if number < 3 else np.full(3, 1 / 3), 1e-3)
        logs.append(log)
    assert np.ptp(weights) > 0.05


@pytest.mark.parametrize("seed", range(3))
def test_an_image_keeps_its_share_of_its_style(seed):
    random = np.random.default_rng(seed)
    patches, other = random.normal(2, 3, (4, 7, 5)), Style(random.normal(size=(4, 5)), random.uniform(1, 2, (4, 5)))
    share = np.array([1.0, 0.0, 0.3, 0.8])
    mixed = np.asarray(restyled(jnp.asarray(patches), other, jnp.asarray(share)), float)
    assert_agree(mixed[0], patches[0], 1e-5)
    assert_agree(mixed.mean(1), share[:, None] * patches.mean(1) + (1 - share[:, None]) * other.mean)
    assert_agree(mixed.std(1), share[:, None] * patches.std(1) + (1 - share[:, None]) * other.deviation)
    assert_agree(style_of(jnp.asarray(patches)).deviation, patches.std(1))


def test_mixstyle_changes_training_costs_its_styles_and_ignores_the_micro_batch():
    def first_round(**fields):
        engine = engine_of("fed_lora", **DOMAINS, method__encoder_learning_rate=0.5, **fields)
        return play_for_updates(engine, 1)[1], engine.round(engine.init())[1].summary

    (plain, without), (mixed, sent) = first_round(), first_round(train__mixstyle=1.0)
    assert_updates_agree(first_round(train__mixstyle=1.0, runtime__micro_batch=3)[0], mixed)
    with pytest.raises(AssertionError):
        assert_agree(mixed, plain, 1e-2)
    assert sent["bytes_up"] - without["bytes_up"] == 3 * 2 * 32 * 4
    assert sent["bytes_down"] - without["bytes_down"] == 3 * (2 * 2 * 32 + 1) * 4


@pytest.mark.parametrize(("method", "fields"), [("linear", {}), ("ridge", {}), ("fedavg", {"method__first_block": 0})])
def test_mixstyle_is_refused_where_it_would_do_nothing(method, fields):
    with pytest.raises(c2.C2PromptError, match=r"train\.mixstyle"):
        engine_of(method, train__mixstyle=0.5, **fields).init()
