"""The study's files, and the page that reports them."""

import json
import runpy
from dataclasses import replace

import pytest

from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import plan_cells
from tests.toys import ROOT

STUDY = ROOT / "experiments"


@pytest.mark.parametrize("file", sorted(STUDY.glob("**/*.yaml")), ids=lambda file: file.stem)
def test_a_sweep_keeps_to_the_yardstick_and_its_results_are_its_own(file, tmp_path):
    folders = {"pacs": "pacs", "frozen": "CIFAR-100-dataset"}
    data = tmp_path / folders.get(file.stem, "PACS" if file.stem.startswith("pacs_") else "cifar-100-binary")
    data.mkdir()
    cells = plan_cells(
        [replace(grid, fields={**grid.fields, "data.path": str(data)}) for grid in read_grids(file)], tmp_path
    )
    for cell in cells:
        tests = str(cell.config.evaluation.test).lower() == "true"
        assert cell.config.seed in ((0, 1, 2) if tests else (100, 101, 102))
    kept = {folder.name.rpartition("-")[2] for folder in (STUDY / "results" / file.stem).glob("*")}
    assert kept <= {cell.workdir.name.rpartition("-")[2] for cell in cells}


@pytest.mark.parametrize("name", ["results.md", "new-knowledge.md", "privacy.md"])
def test_a_page_shows_the_committed_results(name):
    script = runpy.run_path(str(STUDY / "fill_tables.py"))
    page = (ROOT / "docs" / name).read_text("utf-8")
    assert ROOT / "docs" / name in script["PAGES"] and "<!-- end -->" in page
    assert script["filled"](page) == page


def test_the_runner_keeps_small_results_and_repeats_no_run(tmp_path, monkeypatch):
    script = runpy.run_path(str(STUDY / "run.py"))["main"].__globals__
    monkeypatch.setitem(script, "RESULTS", tmp_path / "results")
    for name in ("first", "second"):
        fields = "{backbone.name: 'random:tiny', backbone.image_size: 12}"
        (tmp_path / f"{name}.yaml").write_text(f"{{config: quickstart, methods: ncm, fields: {fields}}}")
        script["main"]([str(tmp_path / f"{name}.yaml"), f"--workdir={tmp_path / name}"])
    first, second = (json.loads(file.read_bytes()) for file in sorted(tmp_path.glob("results/*/*/results.json")))
    (whole,) = (json.loads(file.read_bytes()) for file in tmp_path.glob("first/*/results.json"))
    assert first == second and first["metrics"] == whole["metrics"]
    assert not (tmp_path / "second").exists()
