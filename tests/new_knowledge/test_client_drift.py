"""SCAFFOLD and MOON, and switching to them in the middle of a run."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from c2prompt_jax import methods
from c2prompt_jax.base.arrays import take
from tests.colours import colour_config, colours, scores
from tests.probes import Probe, engine_of, images_of
from tests.toys import assert_agree, assert_identical, difference, play, play_for_updates

pytestmark = pytest.mark.usefixtures("own_methods")

SGD = {"train__optimizer": "sgd", "scenario__phases": 1}
EQUAL_CLIENTS = {"scenario": "domains", "scenario__groups": 3, "train__optimizer": "sgd", "train__epochs": 2}
CURVATURES, OPTIMA = np.array([[1.0, 6.0], [5.0, 1.0], [0.5, 2.0]]), np.array([[1.0, -2.0], [-3.0, 0.5], [4.0, 3.0]])


@methods.pytree
class Quadratic(methods.Objective):
    def terms(self, backbone, params, own, batch):
        return {"quadratic": jnp.full(len(batch.mask), (own[0] * jnp.square(params - own[1])).sum() / 2)}, None


class Quadratics(Probe):
    def init(self):
        return jnp.zeros(2)

    def train(self, state, now, clients):
        own = np.float32(CURVATURES), np.float32(OPTIMA)
        return state, methods.train_copies(Quadratic(), state, self.federation, now, clients, own)[0]

    def commit(self, state, now, uploads):
        return methods.store_shared(state, uploads)


@pytest.mark.parametrize("absences", [{}, {"federation__sample_share": 0.67, "federation__dropout": 0.2}])
def test_scaffold_reaches_the_pooled_optimum_which_fedavg_misses(absences):
    """The clients take different numbers of steps, since they have different numbers of images."""
    fields = SGD | absences | {"scenario__rounds_per_phase": 60, "train__learning_rate": 0.02, "train__epochs": 3}
    engine, optimum = engine_of(Quadratics, rules.scaffold(), **fields), np.average(OPTIMA, 0, CURVATURES)
    assert len(set(-(-engine.timeline.round(0).images // 7))) > 1
    state = play(engine, 60)
    assert_agree(state.method, optimum, 5e-3)
    assert_agree(state.clients["rule_control"][0], CURVATURES * (optimum - OPTIMA), 5e-3)
    assert np.abs(play(engine_of(Quadratics, rules.fedavg(), **fields), 60).method - optimum).max() > 0.1


def test_a_control_is_the_mean_gradient_at_any_learning_rate_and_starts_afresh_with_each_phase():
    engine = engine_of("fed_lora", rules.scaffold(), train__optimizer="sgd", train__epochs=2)
    (state, updates), steps = play_for_updates(engine, 3), 2 * -(-engine.timeline.round(2).images // 7)
    rates = {"prompts": 3e-4, "head": 0.02}
    expected = {
        part: jax.tree.map(lambda update, rate=rate: -(update.T / (rate * steps)).T, updates[2][part])
        for part, rate in rates.items()
    }
    assert_agree(state.clients["rule_control"], (expected["prompts"], expected["head"]), 1e-3)
    assert_agree(state.rule[1]["control"], jax.tree.map(lambda leaf: leaf.mean(0), state.clients["rule_control"]))


@pytest.mark.parametrize("rule", [rules.scaffold, rules.moon])
def test_the_first_round_after_switching_is_fedavg_and_the_next_is_not(rule):
    fields = EQUAL_CLIENTS | {"scenario__rounds_per_phase": 3, "method__encoder_learning_rate": 0.5}
    plain, switching = (engine_of("fed_lora", each, **fields) for each in (rules.fedavg(), rule(first_round=1)))
    states, logs = [plain.init(), switching.init()], []
    for number in range(3):
        before = states[0].method
        states, logs = zip(
            *(engine.round(state) for engine, state in zip((plain, switching), states, strict=True)), strict=True
        )
        expected, found = (difference(state.method, before) for state in states)
        for way in ("bytes_up", "bytes_down"):
            assert logs[1].summary[way] == logs[0].summary[way] * (2 if number and rule is rules.scaffold else 1)
        if number < 2:
            assert_agree(found, expected, 1e-3)
        if number == 1 and rule is rules.moon:
            assert np.allclose([entry["contrast_penalty"] for entry in logs[1].losses], np.log(2), atol=1e-5)
    with pytest.raises(AssertionError):
        assert_agree(found, expected, 1e-3)


def test_moons_term_is_the_contrast_of_three_models_features():
    engine = engine_of("fed_lora", rules.moon(mu=5.0), **EQUAL_CLIENTS, train__batch_size=24)
    first, log = engine.round(engine.init())
    has_trained, last = first.clients["rule_last_prompts"]
    assert_identical(last, log.uploads.prompts)

    last = jax.tree.map(lambda leaf: np.float32(np.random.default_rng(0).normal(size=leaf.shape)), last)
    losses = engine.round(first._replace(clients={"rule_last_prompts": (has_trained, last)}))[1].losses
    features_of = jax.jit(partial(engine.server.method.encoder.of_pixels, engine.federation.backbone))
    for entry in losses:
        received, own = (
            np.asarray(features_of(params, images_of(engine, entry["client"])[0]), float)
            for params in (first.method["model"]["encoder"], take(last, entry["client"]))
        )
        cosines = (received * own).sum(1) / np.linalg.norm(received, axis=1) / np.linalg.norm(own, axis=1)
        expected = 5 * np.log1p(np.exp((cosines - 1) / 0.5)).mean()
        assert entry["contrast_penalty"][0] == pytest.approx(expected, rel=1e-4)
        assert expected < 0.99 * 5 * np.log(2)


@pytest.mark.slow
def test_a_run_with_controls_resumes_forks_and_opens(tmp_path):
    def config(**changes):
        return colour_config("ditto", train__optimizer="sgd", train__epochs=2, **changes)

    with_controls = config(aggregator__rule="scaffold", runtime__keep_rounds=1)
    unbroken = c2.run(with_controls, tmp_path / "run", data=colours())
    logits = c2.load(tmp_path / "run", client=1).logits(colours().images[:3]).clip(-1e3)
    (tmp_path / "run/results.json").unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/round-0004")
    assert scores(c2.run(with_controls, tmp_path / "run", data=colours())) == scores(unbroken)
    assert_identical(c2.load(tmp_path / "run", client=1).logits(colours().images[:3]).clip(-1e3), logits)
    assert set(unbroken.report["client_memory"]) == {"personal", "rule_control"}
    assert scores(c2.fork(tmp_path / "run", 1, None, rules.scaffold(), data=colours())) == scores(unbroken)
    assert scores(c2.fork(tmp_path / "run", 1, data=colours())) != scores(unbroken)


@pytest.mark.parametrize(
    ("method", "rule", "fields", "message"),
    [
        ("linear", rules.scaffold, {}, "train.optimizer=sgd"),
        ("linear", rules.scaffold, SGD | {"train__momentum": 0.9}, "train.momentum"),
        ("linear", rules.scaffold, SGD | {"train__clip_norm": 1.0}, "train.clip_norm"),
        ("linear", rules.scaffold, SGD | {"train__schedule": "cosine"}, "train.schedule"),
        ("linear", rules.scaffold, SGD | {"train__warmup": 0.1}, "train.warmup"),
        ("fed_lora", rules.moon, {"scenario": "overlapping"}, "same classes"),
        ("linear", rules.moon, {}, "trains prompts or LoRA"),
        ("ditto", rules.moon, {"method__tunes": "head"}, "trains prompts or LoRA"),
    ],
)
def test_a_rule_that_would_be_wrong_is_refused_before_training(method, rule, fields, message):
    with pytest.raises(c2.C2PromptError, match=message):
        engine_of(method, rule(), **fields).init()
