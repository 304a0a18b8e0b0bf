"""A stored run whose data is read otherwise today keeps its old reading."""

import shutil

import pytest

import c2prompt_jax as c2
from c2prompt_jax.config import resolve
from c2prompt_jax.runner import experiment
from c2prompt_jax.runner.preparation import prepare_data
from tests.colours import colour_config, scores
from tests.layouts import FLAT, PIXELS, WITH_A_SPLIT, WITHOUT_A_SPLIT, images, lines
from tests.pictures import write_files

ARRAYS = c2.Arrays(PIXELS, ["a", "b", "NA"] * 12, groups=["x", "X", *range(34)])
CASES = {
    "CUB": ("", WITH_A_SPLIT["CUB"][1], {}),
    "Tiny-ImageNet": ("", WITH_A_SPLIT["Tiny-ImageNet"][1], {}),
    "numbers": (*WITHOUT_A_SPLIT["numbers in two spellings"], {}),
    "a quote": (
        "a.csv",
        FLAT | {"a.csv": lines("img/{row}.png,{name},", "path,label,notes").replace(b"21.png,bag,", b'21.png,bag,"')},
        {},
    ),
    "a backslash": ("", images("{name}\\{split}/{row}.png"), {}),
    "domains": (
        "",
        images("{split}x/{name}/{row}.png") | {"testx/bag/a.pgm": b"P5 1 1 255 a"},
        {"data__name": "domain_folders"},
    ),
    "arrays": ("", {}, {}),
}
# What the first release printed for each of them.
FINGERPRINTS = {
    "CUB": "308129fc89d1fa8d",
    "Tiny-ImageNet": "e20143986be28b6a",
    "numbers": "d514906fc56d4188",
    "a quote": "e322d4f6519ae6d3",
    "a backslash": "308129fc89d1fa8d",
    "domains": "057e2e7069dd8904",
    "arrays": "308129fc89d1fa8d",
}


def config_of(case, folder, method="linear"):
    path, files, changes = CASES[case]
    fields = {"data__path": str(write_files(folder, files) / path), "scenario__phases": 1, "train__epochs": 1}
    return colour_config(method, **fields | changes), ARRAYS if case == "arrays" else None


@pytest.mark.parametrize("case", CASES)
def test_it_reads_what_the_first_release_read(case, tmp_path):
    config, arrays = config_of(case, tmp_path)
    assert prepare_data(resolve(config), arrays, as_first_release=True).fingerprint[:16] == FINGERPRINTS[case]


@pytest.mark.parametrize("case", ["CUB", "a quote", "arrays"])
def test_a_stored_run_resumes_forks_replays_and_continues(case, tmp_path, monkeypatch):
    config, arrays = config_of(case, tmp_path / "data")
    config.runtime.update(keep_rounds=(1,), record_uploads=True)
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "prepare_data", lambda settings, given, _: prepare_data(settings, given, True))
        first = c2.run(config, tmp_path / "run", data=arrays)
    (tmp_path / "run/results.json").unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/round-0002")
    for again in (c2.run(config, tmp_path / "run", data=arrays), c2.fork(tmp_path / "run", 1, data=arrays)):
        assert scores(again)[1:] == scores(first)[1:]
        assert "keeps its old reading" in again.report["notes"][-1]
    assert c2.Recording(tmp_path / "run", data=arrays).replay(None, 1).by_task == first.report["accuracy"][-1]

    sequel = colour_config("linear", scenario__phases=1, train__epochs=1, origin__workdir=str(tmp_path / "run"))
    sequel.data.path = str(write_files(tmp_path / "more", WITH_A_SPLIT["lists"][1]))
    for _ in ("started", "opened again"):
        tasks = c2.run(sequel, tmp_path / "sequel", data=[arrays, None]).report["tasks"]
        assert (tasks[0], tasks[1]["test_images"]) == (first.report["tasks"][0], 9)


def test_changed_images_are_still_refused(tmp_path):
    config, _ = config_of("CUB", tmp_path / "data", "ncm")
    c2.run(config, tmp_path / "run")
    write_files(tmp_path / "data", {"CUB/images/bag/0.png": FLAT["img/1.png"]})
    with pytest.raises(c2.C2PromptError, match="the data differs"):
        c2.run(config, tmp_path / "run")
