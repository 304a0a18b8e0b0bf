"""What every method must do in every scenario. `C2PROMPT_TEST_EVERY_METHOD=1` tries all pairs of the two."""

import os
import shutil

import numpy as np
import pytest

import c2prompt_jax as c2
from tests.colours import SCENARIOS, colour_config, colours, scores
from tests.toys import assert_agree, assert_identical

pytestmark = pytest.mark.slow

# The other methods have runs of their own, as in `test_forgetting.py` and `test_defining_terms.py`.
CHOSEN = {
    "overlapping": ("c2prompt", "c2prompt_plus", "c2prompt_released", "fed_dual", "fed_coda", "fed_cprompt", "ncm"),
    "class_incremental": ("lora_lda", "fed_l2p", "linear", "ridge"),
    "domains": ("lorm", "fed_mos", "lwf", "fedweit"),
}
# These train new images against the old classes, and at their published weights nothing balances that.
FAVOUR_NEW_CLASSES = ("cfed", "fedspace")
# Methods whose clients have the only models are in `new_knowledge/test_models.py`.
CASES = [
    (method, scenario)
    for method in c2.methods.NAMES
    for scenario in SCENARIOS
    if not c2.methods.find(method).has_client_models
    if method in CHOSEN[scenario] or os.environ.get("C2PROMPT_TEST_EVERY_METHOD")
]


@pytest.mark.parametrize(("method", "scenario"), CASES)
def test_it_learns_resumes_and_judges_each_image_by_itself(method, scenario, tmp_path):
    config, data = colour_config(method, scenario), colours()
    unbroken = c2.run(config, tmp_path, data=data)
    assert np.nanmean(unbroken.accuracy[0]) >= 85
    if scenario == "class_incremental" and method in FAVOUR_NEW_CLASSES:
        assert min(unbroken.report["within_task"]["accuracy"][-1]) >= 95
        assert unbroken.accuracy[-1, -1] >= 95
    else:
        # Few methods train class-incremental tasks against each other, and a guess between the two would give 50.
        assert unbroken.metrics["defined"]["avg"] >= (65 if scenario == "class_incremental" else 80)
    assert unbroken.report["task_known"] == (scenario == "overlapping")

    images, order = data.images[::17], np.random.default_rng(0).permutation(15)
    model, expected = c2.load(tmp_path), {}
    for task in (None, 1):
        expected[task] = together = model.logits(images, task).clip(-1e3)
        assert_agree(np.concatenate([model.logits(image[None], task) for image in images]).clip(-1e3), together, 1e-6)
        assert_agree(model.logits(images[order], task).clip(-1e3), together[order], 1e-6)

    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0004")
    assert scores(c2.run(config, tmp_path, data=data)) == scores(unbroken)
    assert_identical(c2.load(tmp_path).logits(images).clip(-1e3), expected[None])
