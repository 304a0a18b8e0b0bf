"""The study's files, and the page that reports them."""

import json
import runpy
import shutil
from collections import Counter, defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from c2prompt_jax.config import resolve
from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import plan_cells
from tests.toys import ROOT

STUDY = ROOT / "experiments"


@pytest.mark.parametrize("file", sorted(STUDY.glob("**/*.yaml")), ids=lambda file: file.stem)
def test_a_sweep_keeps_to_the_yardstick_and_its_results_are_its_own(file, tmp_path):
    folders = {"pacs": "pacs", "frozen": "CIFAR-100-dataset"}
    data = tmp_path / folders.get(file.stem, "PACS" if file.stem.startswith("pacs_") else "cifar-100-binary")
    data.mkdir()
    grids = [replace(grid, fields={**grid.fields, "data.path": str(data)}) for grid in read_grids(file)]
    is_final = all(Path(grid.config).stem in ("hundred_classes", "thirteen_tasks") for grid in grids)
    cells = plan_cells(grids, tmp_path)
    for cell in cells:
        tests = str(cell.config.evaluation.test).lower() == "true"
        assert cell.config.seed in (range(5 if is_final else 3) if tests else (100, 101, 102))
    kept = {folder.name.rpartition("-")[2] for folder in (STUDY / "results" / file.stem).glob("*")}
    assert kept <= {cell.workdir.name.rpartition("-")[2] for cell in cells}


@pytest.mark.parametrize("name", ["results.md", "new-knowledge.md", "privacy.md"])
def test_a_page_shows_the_committed_results(name):
    script = runpy.run_path(str(STUDY / "fill_tables.py"))
    page = (ROOT / "docs" / name).read_text("utf-8")
    assert ROOT / "docs" / name in script["PAGES"] and "<!-- end -->" in page
    assert script["filled"](page) == page


def test_rows_with_other_seeds_are_not_paired(tmp_path, monkeypatch):
    script = runpy.run_path(str(STUDY / "fill_tables.py"))["gains"].__globals__
    for name in ("lora_lda-seed0", "lora_lda-seed1", "ridge-seed1", "ridge-seed2"):
        (run,) = (STUDY / "results" / "pacs_confirmation").glob(f"{name}-*")
        shutil.copytree(run, tmp_path / "uneven" / run.name)
    monkeypatch.setitem(script, "RESULTS", tmp_path)
    with pytest.raises(SystemExit, match=r"lora_lda .* lacks seeds \[2\]"):
        script["gains"]("uneven", "Accuracy", "lora_lda")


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


def test_the_finalists_are_ours_and_the_two_best_rivals_with_the_settings_of_their_best_trials(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(STUDY)
    script = runpy.run_path(str(STUDY / "yardstick.py"))["compare"].__globals__
    accuracy = {"lora_lda": 10, "stsa": 70, "ridge": 60, "hgp": 50}
    tested = defaultdict(list)

    def made_up_results(sweep, cell):
        config = resolve(cell.config)
        if sweep != "yardstick_trials":
            assert config.evaluation.test and not config.data.validation_share
            tested[sweep, config.scenario.name, config.method.name].append(config)
        rate, width = config.train.learning_rate, getattr(config.method, "random_features", None)
        score = accuracy.get(config.method.name, 0) + (rate in (0.01, 0.002)) + (width == 2500)
        return {"config": asdict(config), "validation": {"metrics": {"defined": {"avg": score}}}}

    for module in (script, script["best_trial"].__globals__):
        monkeypatch.setitem(module, "results_of", made_up_results)
    script["compare"](STUDY / "yardstick_trials.yaml", str(tmp_path), tmp_path / "runs")
    ablation = tested.pop(("yardstick_ablation", "overlapping", "c2prompt"))
    assert Counter((each.method.lcdc, each.method.cpa, each.train.learning_rate) for each in ablation) == {
        (lcdc, cpa, 0.002): 5 for lcdc in (True, False) for cpa in (True, False)
    }
    for scenario in ("class_incremental", "overlapping"):
        ours, stsa, ridge = (tested.pop(("yardstick", scenario, name)) for name in ("lora_lda", "stsa", "ridge"))
        assert [each.seed for each in ours + stsa + ridge] == 3 * [0, 1, 2, 3, 4]
        assert {(each.train.optimizer, each.train.learning_rate) for each in stsa} == {("adam", 0.01)}
        assert {each.method.random_features for each in ridge} == {2500}
    assert not tested
