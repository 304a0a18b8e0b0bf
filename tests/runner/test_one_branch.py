"""On an accelerator, steps with and without label tokens are one program, in which the plain ones are padded."""

from dataclasses import replace

import jax
import jax.extend
import pytest

from c2prompt_jax.backbone.attention import PLAIN, Kernel
from c2prompt_jax.runner.costs import estimate_costs
from tests.toys import assert_updates_agree, play_for_updates, simulate, toy_config

SGD = {"train__optimizer": "sgd", "train__learning_rate": 0.05, "method__lcdc_epochs": 1}
KEPT_AND_THINNED = {"train__epochs": 3, "train__patch_dropout": 0.4}


def engine(pads, attention=PLAIN, **fields):
    simulation = simulate(toy_config(**SGD, **fields))
    simulation.execution = replace(simulation.execution, pads_to_variant=pads, attention=attention)
    return simulation


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "fields"), [(PLAIN, KEPT_AND_THINNED), (Kernel("gpu", interpret=True), {"train__augment": "crop"})]
)
def test_padding_changes_no_update(attention, fields):
    padded, branched = engine(True, attention, **fields), engine(False, **fields)
    assert padded.execution.keeps_targets(padded.federation.train.epochs, True) == (fields is KEPT_AND_THINNED)
    assert_updates_agree(*(play_for_updates(simulation, 2)[1] for simulation in (padded, branched)))


def products_in(jaxpr):
    inner = (each for step in jaxpr.eqns for each in jax.extend.core.jaxprs_in_params(step.params))
    return sum(step.primitive.name == "dot_general" for step in jaxpr.eqns) + sum(map(products_in, inner))


@pytest.mark.slow
def test_the_step_is_in_the_program_once():
    padded, branched = (
        products_in(estimate_costs(engine(pads, scenario__phases=1)).programs["training"].jaxpr)
        for pads in (True, False)
    )
    assert padded < 0.55 * branched


def test_a_cpu_does_not_pad_and_nor_does_a_users_code(monkeypatch):
    def pads(platform, method):
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        return simulate(toy_config(method)).execution.pads_to_variant

    assert [pads("gpu", "c2prompt"), pads("cpu", "c2prompt")] == [True, False]
    monkeypatch.setattr("c2prompt_jax.runner.engine.is_users", lambda name: True)
    assert not pads("gpu", "c2prompt")
