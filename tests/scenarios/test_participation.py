"""A federation that changes: sampling, dropouts, clients that come and go, and faults."""

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from c2prompt_jax.base.settings import FederationSettings
from c2prompt_jax.federation.participation import attendance
from tests.colours import colour_config, colours
from tests.toys import assert_agree, assert_identical, simulate

HEAD_BYTES = 4 * 3 * 33


def first_log(**changes):
    simulation = simulate(colour_config("linear", **changes), data=colours())
    return simulation.round(simulation.init())[1]


def test_sampling_and_dropouts_have_their_rates():
    active, settings = np.arange(25) % 5 > 0, FederationSettings(sample_share=0.4, dropout=0.25)
    sampled, delivering = np.stack([attendance(settings, 0, number, active) for number in range(2000)], axis=1)
    assert set(sampled.sum(1)) == {8}
    assert sampled.mean(0) == pytest.approx(0.4 * active, abs=0.05)
    assert delivering.mean(0) == pytest.approx(0.3 * active, abs=0.05)
    assert not (delivering & ~sampled).any()


def test_a_dropout_is_sent_the_model_and_changes_nothing():
    config = colour_config(
        "linear", federation__sample_share=0.7, federation__dropout=0.6, scenario__rounds_per_phase=6
    )
    simulation, arrivals = simulate(config, rules.fedavgm(), colours()), set()
    state = simulation.init()
    for _ in range(simulation.rounds):
        before, (state, log) = state, simulation.round(state)
        arrivals.add(count := len(log.summary["clients"]))
        assert (log.summary["bytes_up"], log.summary["bytes_down"]) == (count * HEAD_BYTES, 2 * HEAD_BYTES)
        absent = ~np.asarray(log.uploads.active)
        assert not np.any(log.uploads.updates["weight"][absent])
        assert not np.any(log.uploads.class_counts[absent])
        if not count:
            assert_identical(state[1:], before[1:])
    assert arrivals >= {0, 1}


@pytest.mark.parametrize(
    ("method", "scenario"), [("c2prompt", "overlapping"), ("ridge", "domains"), ("linear", "class_incremental")]
)
def test_clients_join_and_leave(method, scenario):
    config = colour_config(method, scenario, federation__join_phases="0,1,0", federation__leave_phases="9,9,1")
    report = c2.run(config, data=colours()).report
    assert [entry["clients"] for entry in report["rounds"]] == [[0, 2], [0, 2], [0, 1], [0, 1]]
    assert report["metrics"]["defined"]["avg"] >= 80


def test_a_phase_may_be_empty():
    config = colour_config(
        "linear", scenario__phases=3, federation__join_phases="0,2,2", federation__leave_phases="1,3,3"
    )
    report = c2.run(config, data=colours()).report
    assert [entry["clients"] for entry in report["rounds"][::2]] == [[0], [], [1, 2]]
    assert report["accuracy"][0] == report["accuracy"][1]


def test_faults_change_only_their_clients():
    honest, scaled = first_log().uploads, first_log(federation__scaled_clients=1, federation__update_scale=-3).uploads
    assert_agree(scaled.updates["weight"], honest.updates["weight"] * np.array([1, -3, 1])[:, None, None])
    flipped = first_log(federation__flipped_clients=2).uploads
    assert flipped.class_counts[2, :3].tolist() == honest.class_counts[2, 2::-1].tolist()
    assert_identical(flipped.prompts["weight"][:2], honest.prompts["weight"][:2])
    alike = np.einsum("yd,zd->yz", flipped.updates["weight"][2], honest.updates["weight"][2])
    assert alike.argmax(1).tolist() == [2, 1, 0]


def test_a_robust_rule_withstands_what_fedavg_does_not():
    config = colour_config("fed_coda", federation__scaled_clients=0, federation__update_scale=-50)
    averaged = c2.run(config, data=colours()).accuracy[0, 0]
    config.aggregator.update(rule="median", with_heads=True)
    robust = c2.run(config, data=colours()).accuracy[0, 0]
    assert (averaged < 40, robust > 90) == (True, True)


@pytest.mark.parametrize("fault", [{"broken_clients": 1}, {"scaled_clients": 1, "update_scale": 1e300}])
def test_a_non_finite_upload_is_left_out_and_reported(fault):
    config = colour_config("linear", **{f"federation__{name}": value for name, value in fault.items()})
    report = c2.run(config, aggregator=rules.fisher(), data=colours()).report
    assert [(entry["clients"], entry["left_out"]) for entry in report["rounds"]] == [([0, 2], [1])] * 4
    assert "were left out, of client 1" in report["notes"][-1]
    assert report["metrics"]["defined"]["avg"] >= 80


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"federation__flipped_clients": "3"}, "the clients are 0 to 2"),
        ({"federation__join_phases": "0,1"}, "a phase for each of 3 clients"),
        ({"federation__join_phases": "0,0,2"}, "client 2 join in phase 2"),
        ({"federation__join_phases": "1,1,1"}, "No client has images in phase 0"),
        ({"federation__dropout": 1}, "federation.dropout must be a fraction"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(colour_config("linear", **changes), data=colours())
