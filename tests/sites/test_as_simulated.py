"""Sites give what a simulation of the same images gives. `C2PROMPT_TEST_EVERY_METHOD=1` tries every built-in method."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import c2prompt_jax as c2
from tests.sites.federation import (
    ALIKE,
    SITES,
    Sites,
    assert_same_training,
    figures,
    simulate,
    write_sites,
)
from tests.toys import ROOT

SHARED = {"scenario.name": "class_incremental"}
CROPS = {"train.augment": "crop", "train.fixed_crops": 3}
slow = pytest.mark.slow

# Between them: memory, tokens, rows, a phase's values, histograms, pooled and weighed sums, and each kind of rule.
CASES = [
    pytest.param("config.py:ridge", {}, id="ridge"),
    pytest.param("config.py:linear", SHARED | CROPS | {"federation.sample_share": 0.7}, id="sampled"),
    pytest.param("own_code.py:mine", {}, id="own method"),
    pytest.param("config.py:c2prompt", {}, id="c2prompt", marks=slow),
    pytest.param("own_code.py:fed_lora", SHARED, id="own rule", marks=slow),
    pytest.param("config.py:regmean", SHARED, id="regmean", marks=slow),
]
if os.environ.get("C2PROMPT_TEST_EVERY_METHOD"):
    CASES += [pytest.param("config.py:ewc", SHARED, id="ewc")]
    # The first two need a site without labels. TARGET's generator amplifies rounding, between simulations too.
    CASES += [(f"config.py:{name}", {}) for name in c2.methods.NAMES if name not in ("kd3a", "fade", "target")]


@pytest.mark.parametrize(("config", "fields"), CASES)
def test_scores_updates_and_losses_are_the_simulations(config, fields, sites, images, tmp_path, own_methods):
    real, simulated = sites.run(tmp_path / "real", config, fields), simulate(images, tmp_path / "one", config, fields)
    assert figures(real) == figures(simulated)
    assert_same_training(real.workdir, simulated.workdir)
    losses = ([entry["loss"] or 0 for entry in each.report["rounds"]] for each in (real, simulated))
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert not any(entry["sites"]["absent"] for entry in real.report["rounds"])


def test_sites_draw_their_own_validation_images_and_may_leave_the_test_images_alone(sites, tmp_path):
    fields = {"data.validation_share": 0.3, "evaluation.test": False}
    report = sites.run(tmp_path / "run", "config.py:ridge", fields).report
    assert report["pooled_accuracy"] == [None, None]
    assert report["validation"]["pooled_accuracy"][-1] > 60


def test_a_site_without_labels_adapts_and_is_tested(tmp_path):
    images, fields = (
        write_sites(tmp_path / "images", SITES | {"d": {0: (0, 1, 2)}}, "d"),
        {"method.pseudo_labels": True},
    )
    real = Sites(images, tmp_path / "memory").run(tmp_path / "real", "config.py:ridge", fields)
    assert figures(real) == figures(simulate(images, tmp_path / "one", "config.py:ridge", fields))
    assert real.report["held_out"]["images"] == 9
    assert_same_training(tmp_path / "real", tmp_path / "one")


def test_without_phases_the_scenario_draws_tasks_from_the_declared_classes(tmp_path):
    images, fields = write_sites(tmp_path / "images", {site: {0: range(6)} for site in "abc"}), SHARED
    for site in "abc":
        for split in ("train", "test"):
            (images / site / "phase-0" / split).rename(images / site / split)
        (images / site / "phase-0").rmdir()
    (images / "b/train/red").rename(images / "b/train/ RED")
    lines = (images / "table.csv").read_text().replace("phase-0/", "").replace("b/train/red/", "b/train/ RED/")
    (images / "table.csv").write_text(lines.replace(",phase,", ",").replace(",0,", ","))
    real = Sites(images, tmp_path / "memory").run(tmp_path / "real", "config.py:ridge", fields)
    assert figures(real) == figures(simulate(images, tmp_path / "one", "config.py:ridge", fields))
    assert [(len(task["classes"]), task["clients"]) for task in real.report["tasks"]] == [(3, [0, 1, 2])] * 2


def windows(arrays):
    """Every two neighbouring 32-bit values that differ and are not zero."""
    found = set()
    for array in arrays:
        bits = np.asarray(array, np.float32).ravel().view(np.uint32).astype(np.uint64)
        first, second = bits[:-1], bits[1:]
        found.update((first << np.uint64(32) | second)[(first != second) & (first > 0) & (second > 0)].tolist())
    return found


@slow
@pytest.mark.parametrize("method", ["c2prompt", "glfc"])
def test_no_message_holds_pixels_or_memory_and_the_bytes_are_the_simulations(method, sites, images, tmp_path):
    from PIL import Image

    from c2prompt_jax.backends.flower.messages import payload_of

    result = sites.run(tmp_path / "run", f"config.py:{method}")
    payloads = [payload_of(each.content) for _, *pair in sites.messages for each in pair]
    assert {key for _, *pair in sites.messages for each in pair for key in each.content} == {"text", "arrays"}
    assert max(len(str(payload.text)) for payload in payloads) < 12_000  # Too short to hide the images in.
    arrays = [array for payload in payloads for array in payload.arrays]
    sent = windows(array for array in arrays if array.dtype.kind in "fu")

    pixels = [np.asarray(Image.open(file)) for file in images.rglob("*.png")]
    assert not sent & windows([*pixels, *(each / np.float32(255) for each in pixels)])
    memory = [array for file in (tmp_path / "memory").glob("*/*/memory/*") for array in load_file(file).values()]
    kept = windows(array for array in memory if array.size > 100)
    assert len(kept) > 200
    assert not sent & kept
    filed = [array for file in (tmp_path / "memory").glob("*/*/phase-*/*") for array in load_file(file).values()]
    assert set() < windows(filed) <= sent  # The search finds what was sent.

    for way in ("up", "down"):
        in_messages = sum(entry["sites"][f"bytes_{way}"] for entry in result.report["rounds"])
        assert in_messages == pytest.approx(result.report["bytes"][way], rel=0.01)


def test_the_work_directory_is_an_ordinary_one_and_needs_no_image(tmp_path):
    images = write_sites(tmp_path / "images", ALIKE)
    Sites(images, tmp_path / "memory").run(tmp_path / "run", "config.py:ridge", SHARED)
    shutil.rmtree(images)
    red = np.full((1, 8, 8, 3), (160, 90, 90), np.uint8)
    model = c2.load(c2.export(tmp_path / "run", tmp_path / "export"))
    assert model.class_names[model.predict(red)[0]] == "red"
    np.testing.assert_array_equal(c2.load(tmp_path / "run").logits(red), model.logits(red))
    c2.report(tmp_path / "run", output=tmp_path / "report")
    page = (tmp_path / "report/report.html").read_text()
    assert "Ridge" in page and "β" not in page and "scenario.beta" not in page
    assert not list((tmp_path / "run").glob("predictions*"))
    with pytest.raises(c2.C2PromptError, match="trained at real sites"):
        c2.audit(tmp_path / "run")


def test_a_stored_run_of_format_3_opens_and_needs_no_site_to_show_its_results(tmp_path):
    shutil.unpack_archive(ROOT / "tests/samples/sites-format-3.tar.xz", tmp_path)
    (tmp_path / "run/results.json").unlink()
    result = Sites(tmp_path / "run", tmp_path, names=["nobody"]).run(tmp_path / "run", "config.py:ncm", SHARED)
    assert result.report["sites"]["names"] == ["a", "b", "c"]
    model = c2.load(tmp_path / "run")
    assert model.class_names[model.predict(np.full((1, 8, 8, 3), (160, 90, 90), np.uint8))[0]] == "red"
