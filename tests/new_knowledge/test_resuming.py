"""Options that change a round resume as a plain run does. The new methods' own tests resume those."""

import shutil

import pytest

import c2prompt_jax as c2
from tests.colours import colour_config, colours, scores


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("fed_lora", {"train__mixstyle": 0.5}),
        ("linear", {"aggregator__rule": "generalization_adjustment"}),
        ("fed_lora", {"aggregator__rule": "moon"}),
        ("linear", {"federation__backdoor_clients": (0,), "evaluation__novelty": "mahalanobis"}),
        ("ccvr", {"method__tunes": "head", "method__all_classes": True}),
    ],
)
def test_a_run_resumes_within_a_phase(method, fields, tmp_path):
    config = colour_config(method, train__epochs=1, **fields)
    unbroken = c2.run(config, tmp_path, data=colours())
    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0004")
    resumed = c2.run(config, tmp_path, data=colours())
    assert scores(resumed) == scores(unbroken)
    assert all(resumed.report[name] == unbroken.report[name] for name in ("novelty", "attack_success"))
