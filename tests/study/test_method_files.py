"""Sweeps of methods in a user's own files, and a sweep's callback."""

import json
from pathlib import Path

import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.config.fingerprints import describe_method
from c2prompt_jax.methods import registry
from c2prompt_jax.study.method_files import split_reference
from c2prompt_jax.study.sweep_files import method_names, read_grids
from c2prompt_jax.study.sweeps import Grid, plan_cells
from tests.colours import colour_config, colours
from tests.pictures import encoded, picture

METHODS = """
from dataclasses import dataclass
from pathlib import Path

from c2prompt_jax import methods

with open(Path(__file__).with_suffix(".log"), "a") as log:
    log.write("ran ")
SCALE = 1.0


class NearMean(methods.find("ncm")):
    @dataclass(frozen=True)
    class Settings(methods.find("ncm").Settings):
        name: str = "near"

    def init(self):
        assert SCALE
        return super().init()


@methods.register
class FarMean(NearMean):
    @dataclass(frozen=True)
    class Settings(NearMean.Settings):
        name: str = "far"
"""
GET_CONFIG = """

def get_config(method="far"):
    import c2prompt_jax as c2

    return c2.get_config("quickstart", method)
"""


@pytest.fixture(autouse=True)
def file(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_USERS", {})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "My Code").mkdir()
    (tmp_path / "My Code/Two-Means.py").write_text(METHODS)
    return Path("My Code/Two-Means.py")


def times_run(file):
    return len(file.with_suffix(".log").read_text().split())


def planned(*methods, config="quickstart"):
    return [cell.workdir.name for cell in plan_cells([Grid(config, methods)], "runs")]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("Powder fed-coda; ncm", ["powder", "fed_coda", "ncm"]),
        (["My Code/A-b.py:Mine,Fed-L2P", "ncm"], ["My Code/A-b.py:Mine", "fed_l2p", "ncm"]),
        (r"ncm, C:\My Code (1)\A.PY:mine ridge", ["ncm", r"C:\My Code (1)\A.PY:mine", "ridge"]),
        ("a.py:x B.py:y, Only One.py", ["a.py:x", "B.py:y", "Only One.py"]),
        ([{"A.py": "x"}], ["A.py:x"]),
    ],
)
def test_names_are_tidied_and_paths_are_not(typed, expected):
    assert method_names(typed) == expected


def test_a_windows_drive_is_part_of_the_path():
    assert split_reference(r"C:\code\A.py:Mine") == (r"C:\code\A.py", "Mine")
    assert split_reference(r"C:\code\A.py") == (r"C:\code\A.py", None)


def test_two_methods_of_one_file_run_it_once(file, capsys):
    methods = f"--methods={file}:near,Powder,{file.absolute()}:FarMean"
    assert cli.main(["sweep", "--config=quickstart", methods, "--seeds=0-1", "--dry-run"]) == 0
    assert [name.partition("-")[0] for name in capsys.readouterr().out.split()] == ["near", "powder", "far"] * 2
    assert times_run(file) == 1


def test_a_method_may_be_the_files_only_one_or_have_no_global_name(file):
    Path("a,b.py").write_text(METHODS.partition("@methods.register")[0])
    Path("unnamed.py").write_text(METHODS + "del FarMean")
    assert planned(*method_names(["a,b.py", "unnamed.py:far"])) == planned(f"{file}:near", f"{file}:far")


def test_a_sweep_file_looks_beside_itself_first(file):
    Path(file.name).write_text("raise RuntimeError")
    Path("here.py").write_text(METHODS)
    (file.parent / "sweep.yaml").write_text(f"config: quickstart\nmethods: [{file.name}:near, here.py:far, ncm]\n")
    cells = plan_cells(read_grids(file.parent / "sweep.yaml"), "runs")
    assert [cell.config.method.name for cell in cells] == ["near", "far", "ncm"]


def test_the_fingerprint_is_that_of_the_same_file_as_a_config(file):
    file.write_text(METHODS + GET_CONFIG)
    as_config, fingerprint = planned("far", config=file), describe_method("far")
    registry._USERS.clear()
    assert (planned(f"{file}:far"), describe_method("far")) == (as_config, fingerprint)
    file.write_text(METHODS.replace("1.0", "2.25") + GET_CONFIG)
    assert planned(f"{file}:far") != as_config


def test_a_namesake_in_the_config_file_does_not_replace_the_chosen_method(file):
    Path("config.py").write_text(METHODS.replace("1.0", "2.0") + GET_CONFIG)
    assert planned(f"{file}:far", "ncm", config="config.py") == planned(f"{file}:far", "ncm")


@pytest.mark.parametrize(
    ("source", "methods", "message"),
    [
        ("", "Absent.py:near", "The method file Absent.py does not exist"),
        ("x = 1\n1 / 0", "m.py:near", "The method file m.py failed on line 2: ZeroDivisionError"),
        ("raise SystemExit(0)", "m.py:near", "failed on line 1: SystemExit"),
        ("def f(:", "m.py:near", "SyntaxError"),
        ("from c2prompt_jax.methods import Method", "m.py:near", "m.py defines no method"),
        (METHODS, "m.py:naer", "one of: near (class NearMean), far (class FarMean)"),
        (METHODS, "m.py", "m.py has several methods"),
        (METHODS + "class Twin(NearMean): ...", "m.py:near", "near (class NearMean), near (class Twin)"),
        (METHODS + "class Half(methods.Method): ...", "m.py:Half", "Half must define"),
        (METHODS + "class Mine(methods.find('ncm')): ...", "m.py:Mine", "The name ncm is taken"),
        (METHODS, "m.py:near,My Code/Two-Means.py:near", "are both named near"),
    ],
)
def test_a_mistake_is_explained_before_any_run(source, methods, message, capsys):
    Path("m.py").write_text(source)
    assert cli.main(["sweep", "--config=quickstart", f"--methods=ncm,{methods}"]) == 1
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()


def test_a_swept_method_resumes_predicts_and_exports_and_only_the_user_runs_its_file(file, capsys):
    def sweep(**options):
        registry._USERS.clear()
        return c2.sweep(colour_config, "runs", methods=[f"{file}:near"], data=colours(), **options)[0]

    cell, replayed = sweep(), []
    again = sweep(callback=lambda number, figures: replayed.append(number))
    assert (again.workdir, again.result.report, replayed) == (cell.workdir, cell.result.report, [])

    Path("image.png").write_bytes(encoded(picture(0, 0)))
    registry._USERS.clear()
    assert "near" in c2.report("runs").tables()
    assert cli.main(["predict", str(cell.workdir), "image.png"]) == 1
    assert (times_run(file), "Unknown method 'near'" in capsys.readouterr().err) == (2, True)
    for command in (["export", str(cell.workdir), "model"], ["predict", "model", "image.png"]):
        for config in (file, f"{file}:NearMean")[: 1 + (command[0] == "predict")]:
            registry._USERS.clear()
            assert cli.main([*command, f"--config={config}"]) == 0
    printed = capsys.readouterr()
    assert (printed.out.count("image.png: "), "has changed" in printed.err, times_run(file)) == (2, False, 5)

    description = json.loads(Path("model/model.json").read_text())
    description["config"]["method"]["name"] = f"{file}:near"
    Path("model/model.json").write_text(json.dumps(description))
    with pytest.raises(c2.C2PromptError, match="Unknown method"):
        c2.load("model")
    assert times_run(file) == 5


def test_a_callback_hears_every_round_and_learns_its_cell_if_it_asks():
    by_cell, plain, by_run = [], [], []

    def with_cell(number, figures, *, cell):
        by_cell.append((cell.workdir, cell.config.seed, number))

    cells = c2.sweep(colour_config("ncm"), "a", seeds=[3, 5], data=colours(), callback=with_cell)
    assert by_cell == [(cells[i].workdir, seed, number) for i, seed in enumerate([3, 5]) for number in range(4)]
    c2.sweep(colour_config("ncm"), "b", data=colours(), callback=lambda *given: plain.append(given))
    c2.run(colour_config("ncm"), data=colours(), callback=lambda *given: by_run.append(given))
    swept, single = ([(number, figures | {"seconds": 0}) for number, figures in each] for each in (plain, by_run))
    assert (len(swept), swept) == (4, single)


@pytest.mark.parametrize("callback", ["print", 0, lambda figures: None, lambda cell, number, figures: None])
def test_a_wrong_callback_is_refused_before_any_run(callback):
    with pytest.raises(c2.C2PromptError, match=r"callback must be a function of \(round_number, figures\)"):
        c2.sweep("quickstart", "runs", callback=callback)
    assert not Path("runs").exists()
