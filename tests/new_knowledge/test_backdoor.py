"""Clients that stamp a patch on their images."""

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.data.stamped import stamp
from tests.colours import colour_config, colours, scores
from tests.probes import engine_of

FIELDS = {"scenario__phases": 1, "scenario__clients": 5, "scenario__beta": 100.0, "scenario__max_train_per_class": 30}


def test_the_patch_is_a_chequerboard_of_a_sixth_of_the_side():
    stamped = stamp(np.full((2, 36, 42, 3), 7, np.uint8))
    assert (stamped[1, :6, :6, 2] == np.kron([[255, 0, 255], [0, 255, 0], [255, 0, 255]], np.ones((2, 2)))).all()
    assert (stamped[:, 6:] == 7).all() and (stamped[:, :, 6:] == 7).all()


def test_attackers_stamp_and_relabel_their_share_of_other_classes_images():
    clean, attacked = (
        engine_of(**FIELDS, federation__backdoor_clients=clients, federation__backdoor_class="4").experiment.data
        for clients in ((), (1,))
    )
    for before, after in zip(clean.plan.holdings, attacked.plan.holdings, strict=True):
        images, changed = clean.store.load(before.rows, clean.centre, (8, 8)), after.rows != before.rows
        others = clean.catalogue.labels[before.rows] != 4
        assert changed.sum() == round(others.sum() / 2) * (before.client == 1) and others[changed].all()
        assert (attacked.catalogue.labels[after.rows][changed] == 4).all()
        images[changed] = stamp(images[changed])
        assert (attacked.store.load(after.rows, clean.centre, (8, 8)) == images).all()


def test_stamping_none_is_the_clean_run():
    clean, harmless = (
        c2.run(colour_config("linear", **FIELDS, **fields), data=colours())
        for fields in ({}, {"federation__backdoor_clients": 0, "federation__backdoor_share": 0})
    )
    assert scores(harmless) == scores(clean)
    assert clean.report["attack_success"] is None and harmless.report["attack_success"][0] < 20


def test_the_median_withstands_a_backdoor_that_fedavg_lets_in(tmp_path):
    attack = {"federation__backdoor_clients": 0, "federation__scaled_clients": 0, "federation__update_scale": 5.0}
    success = {}
    for rule in ("fedavg", "median"):
        config = colour_config("linear", **FIELDS, **attack, aggregator__rule=rule, scenario__rounds_per_phase=4)
        (success[rule],) = c2.run(config, tmp_path / rule, data=colours()).report["attack_success"]
    test = engine_of(**FIELDS).experiment.data.plan.tasks[0].test
    others = colours().images[test[colours().labels[test] != 0]]
    assert success["fedavg"] == pytest.approx(100 * np.mean(c2.load(tmp_path / "fedavg").predict(stamp(others)) == 0))
    assert success["fedavg"] > success["median"] + 30
    assert "Attack success" in c2.report(tmp_path).tables(only="further")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"federation__backdoor_clients": 3}, "clients are 0 to 2"),
        ({"federation__backdoor_clients": 0, "federation__backdoor_class": "cat"}, "federation.backdoor_class"),
    ],
)
def test_a_wrong_attacker_or_class_is_refused(fields, message):
    with pytest.raises(c2.C2PromptError, match=message):
        engine_of(**fields)
