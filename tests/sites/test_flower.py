"""A short run with real Flower processes, on loopback, with TLS and node authentication."""

import json
import shutil
import time

import pytest

import c2prompt_jax as c2
from tests.sites.federation import assert_same_training, figures, simulate, write_sites
from tests.toys import ROOT

pytestmark = pytest.mark.slow

FIELDS = {"backbone.name": "random:tiny", "backbone.image_size": 8, "scenario.rounds_per_phase": 1}
FIELDS |= {"train.optimizer": "sgd", "train.learning_rate": 0.05, "data.name": "folder"}


def test_three_sites_give_the_simulations_result_and_a_stranger_is_turned_away(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples/federation")
    from local_federation import APP, LocalFederation

    images = write_sites(tmp_path / "images", {"a": {0: (0, 1, 2)}, "b": {0: (1, 2)}, "c": {0: (0, 2)}})
    shutil.copytree(images / "a", images / "stranger")
    with LocalFederation(tmp_path / "flower") as federation:
        federation.make_key("stranger")
        for site in ("stranger", "a", "b", "c"):
            if site != "stranger":
                federation.register(site)
            federation.start_site(site, images / site, tmp_path / "memory" / site)
        changes = " ".join(f"{name}={value}" for name, value in FIELDS.items())
        started = time.monotonic()
        run = federation.run(config="config.py:linear", workdir=tmp_path / "run", set=changes, timeout=300)
        output = run.communicate(timeout=900)[0]
        assert federation.processes["stranger"].wait(max(1, started + 120 - time.monotonic())) != 0
        assert "SuperNode ID" not in federation.log("stranger") and "SuperNode ID" in federation.log("a")

    assert "Results:" in output and "Traceback" not in output, output
    real = c2.Result(json.loads((tmp_path / "run/results.json").read_text()), tmp_path / "run")
    assert real.report["sites"]["names"] == ["a", "b", "c"]
    assert figures(real) == figures(simulate(images, tmp_path / "one", f"{APP}/config.py:linear", FIELDS))
    assert_same_training(tmp_path / "run", tmp_path / "one")
