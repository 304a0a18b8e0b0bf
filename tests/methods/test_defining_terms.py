"""Without its defining term, a baseline is the method that it builds on."""

from dataclasses import dataclass
from functools import cache

import jax
import numpy as np
import optax
import pytest

import c2prompt_jax as c2
from c2prompt_jax import methods
from c2prompt_jax.methods.parts.encoders import Adapters, FrozenFeature, Prefix
from c2prompt_jax.methods.parts.tuning import TaskLoss, Tuning, TuningSettings
from tests.colours import colours
from tests.probes import engine_of
from tests.toys import assert_agree, difference, play

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("own_methods")]

# Every client has eight images of each domain, so weights by images are also equal weights.
EVEN = {"scenario": "domains", "scenario__groups": 1, "train__epochs": 1}
SGD = {"optimizer": "sgd", "momentum": None, "weight_decay": None, "clip_norm": None, "schedule": "constant"}


def change_in_three_rounds(method, read=lambda state: state["model"], **fields):
    """The last round is in the second phase."""
    changes = {f"train__{name}": SGD[name] for name in SGD} | {f"method__{name}": fields[name] for name in fields}
    engine = engine_of(method, **EVEN, **changes, method__encoder_learning_rate=None)
    change = difference(read(play(engine, 3).method), read(engine.init().method))
    return {
        part: np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(change[part])])
        for part in change
        if jax.tree.leaves(change[part])
    }


@cache
def plain_fine_tuning():
    return change_in_three_rounds("fedavg")


@pytest.mark.parametrize(
    ("method", "field", "nothing", "something"),
    [
        ("ewc", "penalty_weight", 0, 10),
        ("lwf", "distillation_weight", 0, 5),
        ("target", "distillation_weight", 0, None),
        ("fedproto", "prototype_weight", 0, 5),
        ("ccvr", "refit_epochs", 0, 1),
        ("fisher_avg", "fisher_floor", 1e9, 1e-12),
    ],
)
def test_it_is_fedavg(method, field, nothing, something):
    assert_agree(change_in_three_rounds(method, **{field: nothing}), plain_fine_tuning(), 1e-3)
    if something:
        with pytest.raises(AssertionError):
            assert_agree(change_in_three_rounds(method, **{field: something}), plain_fine_tuning(), 1e-3)


def averaging(encoder, loss=TaskLoss):
    """FedAvg of this encoder and a head."""

    class Plain(Tuning):
        @dataclass(frozen=True)
        class Settings(TuningSettings):
            name: str = "plain"

        def build_encoder(self):
            return encoder

        def train(self, state, now, clients):
            return state, self.train_model(loss(encoder), state["model"], now, clients)

    return Plain


@methods.pytree
class SigmoidLoss(TaskLoss):
    def terms(self, backbone, params, own, batch):
        logits = self.logits(backbone, params, own, batch)
        return {"sigmoid": optax.sigmoid_binary_cross_entropy(logits, jax.nn.one_hot(batch.labels, 6)).mean(1)}, None


@pytest.mark.parametrize(
    ("method", "fields", "base"),
    [
        ("cfed", {"reviewers": 0}, [FrozenFeature(())]),
        ("fedspace", {"prototype_weight": 0, "tunes": "prefix"}, [Prefix((7,), 2)]),
        ("hgp", {"refit_epochs": 0}, [Prefix((7,), 2)]),
        (
            "glfc",
            {"replay_weight": 0, "distillation_weight": 0, "gradient_compensation": False},
            [FrozenFeature(()), SigmoidLoss],
        ),
    ],
    ids=["cfed", "fedspace", "hgp", "glfc"],
)
def test_it_averages_a_head_and_any_prefix(method, fields, base):
    assert_agree(change_in_three_rounds(method, **fields), change_in_three_rounds(averaging(*base)), 1e-3)


def test_fed_mos_averages_adapters():
    def second_tasks(state):
        return {"encoder": jax.tree.map(lambda leaf: leaf[1], state["adapters"]), "head": state["head"]}

    found = change_in_three_rounds("fed_mos", second_tasks, separation_weight=0, adapter_momentum=0, refit_epochs=0)
    assert_agree(found, change_in_three_rounds(averaging(Adapters((7,), 3, 0.1, 0.1))), 1e-3)


def test_stsa_is_ridge_if_its_adapters_stay_at_zero():
    shared = {"method__random_features": 50, "method__regulariser": 3.0}
    engines = (
        engine_of("ridge", **shared),
        *(engine_of("stsa", **shared, method__adapter_scale=scale) for scale in (1e-9, 10)),
    )
    ridge, still, adapted = (engine.model(play(engine, 4)).logits(colours().images[::17]) for engine in engines)
    assert_agree(still, ridge, 1e-3)
    assert np.abs(adapted - ridge).max() > 0.01


@pytest.mark.parametrize(("changed", "reviewers"), [(1, 1), (2, 1), (2, 2), (3, 2), (3, 5)])
def test_no_client_of_cfed_only_reviews(changed, reviewers):
    engine = engine_of("cfed", method__reviewers=reviewers)
    state, now = {"old": np.arange(3)[:, None] < np.full(6, changed)}, engine.timeline.round(2)
    turns = np.array([engine.server.method.reviewers(state, now._replace(in_phase=number)) for number in range(6)])
    assert not (turns[1:] & turns[:-1]).any()
    assert turns.any(0).tolist() == [client < changed for client in range(3)]


@pytest.mark.parametrize(
    ("method", "field", "value"), [("fedavg", "train__patch_dropout", 0.5), ("target", "method__warmup_rounds", 3)]
)
def test_a_setting_that_would_do_nothing_is_refused(method, field, value):
    with pytest.raises(c2.C2PromptError, match=field.replace("__", ".")):
        engine_of(method, method__first_block=0, **{field: value})
