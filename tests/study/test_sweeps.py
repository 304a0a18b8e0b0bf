import json

import jax
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.study.sweep_files import read_grids
from c2prompt_jax.study.sweeps import Grid, plan_cells
from tests.colours import colour_config, colours

TINY = ["--config.backbone.name=random:tiny", "--config.backbone.image_size=12"]


def names(cells):
    return [cell.workdir.name.rpartition("-")[0] for cell in cells]


def test_a_field_is_varied_only_for_the_methods_and_rules_that_have_it(tmp_path):
    grid = Grid("quickstart", ["c2prompt", "powder"], [0, 1], {"method.tau": [0.1, 1]})
    per_seed = ["c2prompt-tau=0.1", "c2prompt-tau=1.0", "powder"]
    assert names(plan_cells([grid], tmp_path)) == [f"{name}-seed{seed}" for seed in (0, 1) for name in per_seed]
    rules = Grid("quickstart", vary={"aggregator.faulty": [0, 1], "aggregator.rule": ["krum", "median"]})
    assert len(plan_cells([rules], tmp_path)) == 3
    trained = {"train.epochs": [1, 2], "aggregator.rule": ["fedavg", "median"]}
    assert len(plan_cells([Grid("quickstart", ["ncm", "ridge", "linear"], vary=trained)], tmp_path)) == 6


def test_shards_share_a_sweep_and_nothing_is_trained_twice(tmp_path, monkeypatch):
    options = {"methods": ["linear", "ncm"], "seeds": range(2), "data": colours()}
    first = c2.sweep(colour_config, tmp_path, shard=(0, 2), **options)
    assert [cell.result is not None for cell in first] == [True, False, True, False]
    assert c2.report(tmp_path).tables().count("not started") == 2
    c2.sweep(colour_config, tmp_path, shard=(1, 2), **options)
    monkeypatch.delattr("c2prompt_jax.runner.engine.Engine.round")
    again = c2.sweep(colour_config, tmp_path, vary={"train.epochs": [6]}, **options)
    assert [cell.workdir for cell in again] == [cell.workdir for cell in first]
    assert (again[2].result.report, {cell.error for cell in again}) == (first[2].result.report, {None})


def test_later_cells_compile_nothing(tmp_path, caplog):
    c2.sweep(colour_config("linear"), tmp_path, data=colours())
    with jax.log_compiles():
        c2.sweep(colour_config("linear"), tmp_path, vary={"train.learning_rate": [0.01, 0.1]}, data=colours())
    assert [record.message[:60] for record in caplog.records if record.message.startswith("Compiling")] == []


def test_it_goes_on_past_a_failed_cell_and_lists_it(tmp_path, capsys):
    flags = [
        "sweep",
        "--config=quickstart:linear",
        *TINY,
        "--vary",
        "train.learning_rate=1e38,0.01",
        f"--workdir={tmp_path}",
    ]
    assert cli.main(flags) == 1
    output = capsys.readouterr().out
    assert "1 of 2 runs have finished" in output
    assert "Failed: linear-learning_rate=1e_38-seed0" in output
    assert "failed: The cross_entropy loss" in c2.report(tmp_path).tables()
    (finished,) = tmp_path.glob("*/results.json")
    assert json.loads(finished.read_text())["config"]["train"]["learning_rate"] == 0.01


CLEAN = """config: quickstart
methods: [powder, fed_coda]
seeds: [0, 1]
vary:
  method.blocks: [[4, 5], [6]]
  train.learning_rate: [0.001]
fields:
  train.epochs: 1
"""
TYPED = """\ufeff---
# Mine
Config: Quickstart

METHODS: Powder, fed-coda
seeds: 0-1
vary:
  method.blocks: (4,5); (6)
  train.learning_rate: 1e-3
fields:
  train:
    epochs: 1
"""


@pytest.mark.parametrize("text", [TYPED.replace("\n", "\r\n"), "- " + CLEAN.replace("\n", "\n  ")])
def test_a_file_as_people_type_it(text, tmp_path):
    (tmp_path / "clean.yaml").write_text(CLEAN)
    (tmp_path / "typed.yaml").write_text(text, newline="")
    clean, typed = (
        [cell.workdir for cell in plan_cells(read_grids(tmp_path / f"{name}.yaml"), tmp_path)]
        for name in ("clean", "typed")
    )
    assert (len(clean), typed) == (8, clean)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--config=quickstart --methods=powder,ridg", "Did you mean ridge?"),
        ("--config=quickstart --methods=powder --vary method.tau=1,2", "of this sweep has the field 'method.tau'"),
        ("--config=quickstart --vary train.epoch=1,2", "Did you mean train.epochs?"),
        ("--config=folder --config.data.path=/no/such --seeds=0-2", "does not exist"),
        ("--config=quickstart --vary train.epochs=1,0", "train.epochs must be at least 1"),
        ("--config=quickstart --methods=fed_l2p --vary method.prompt_length=2,1", "must be even for a prefix"),
        ("--config=quickstart --methods=fed_l2p --vary method.top_prompts=1,99", "at most method.pool_size"),
        ("{config: quickstart, methods: fed_dual, fields: {method.shared_blocks: [2], method.blocks: [2]}}", "in both"),
        ("--config=quickstart --vary train.epochs=", "no values for train.epochs"),
        ("--config=quickstart --vary train.epochs", "--vary must be as in"),
        ("--config=quickstart --seeds=3-1", "Seeds are whole numbers"),
        ("--config=quickstart --seeds=0-9999 --methods=ncm,ridge", "the limit is 10,000"),
        ("--config=quickstart --shard=4/4", "count from 0"),
        ("--config=quickstart --vary runtime.precision=float32,bfloat16", "cannot be varied"),
        ("--seeds=0", "Give --config or a sweep file"),
        ("config: quickstart\nseed: 1\n", "Did you mean seeds?"),
        ("config: quickstart\nseeds: 1\nSeeds: 2\n", "line 3"),
        ("config: quickstart\nvary:\n\ttrain.epochs: 1\n", "line 3"),
        ("config: quickstart\nvary: [train.epochs]\n", "a line for each field"),
        ("config: !!python/object/apply:print [1]\n", "needs `config: NAME`"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_run(given, message, tmp_path, capsys):
    (tmp_path / "sweep.yaml").write_text(given)
    flags = given.split() if given.startswith("--") else [str(tmp_path / "sweep.yaml")]
    assert cli.main(["sweep", *flags, f"--workdir={tmp_path / 'runs'}"]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_a_cell_is_found_from_another_directory_and_with_another_copy_of_the_data(tmp_path, monkeypatch):
    def planned(*paths):
        return [cell.workdir for cell in plan_cells([Grid("folder", vary={"data.path": paths})], tmp_path / "runs")]

    for node in "ab":
        (tmp_path / node / "images").mkdir(parents=True)
    here = planned(tmp_path / "a/images")[0].name[-8:]
    monkeypatch.chdir(tmp_path / "b")
    assert planned("images")[0].name[-8:] == here
    assert len(set(planned("images", "../a/images"))) == 2
