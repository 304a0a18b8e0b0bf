"""What a report needs to go into a paper: names, the best in bold, chosen rows and columns, and legible curves."""

import csv
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import confusion_matrix

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.config import resolve
from c2prompt_jax.study import comparisons, display_names, run_figures
from c2prompt_jax.study.groups import benchmarks_of
from c2prompt_jax.study.runs import find_runs
from tests.toys import ROOT

SAMPLE = ROOT / "tests/samples/workdir-format-3"
# By method and β, the final average accuracy and the forgetting.
FIGURES = {"c2prompt": {0.5: (80, 3), 0.1: (70, 5)}, "fed_l2p": {0.5: (60, 2), 0.1: (75, 9)}, "ridge": {0.5: (50, 2)}}


def write_run(folder, method, beta, average=50.0, forgetting=1.0, /, **changes):
    stored, config = json.loads((SAMPLE / "results.json").read_text()), c2.base_config(method, "class_incremental")
    config.data.path, config.scenario.beta, config.train.epochs = "/somewhere/=birds", beta, 7
    config.update(changes)
    config.scenario.rounds_per_phase = stored["config"]["scenario"]["rounds_per_phase"]
    stored["config"] = resolve(config).to_dict()
    stored["provenance"] |= {"aggregator": None, "method": None}
    stored["metrics"]["defined"] |= {"avg": average, "fm": forgetting}
    (folder / f"{method}-{beta}").mkdir()
    (folder / f"{method}-{beta}/results.json").write_text(json.dumps(stored))


@pytest.fixture
def runs(tmp_path, monkeypatch):
    monkeypatch.setattr("c2prompt_jax.study.reports._plots", lambda benchmark: [])
    for method, by_beta in FIGURES.items():
        for beta, figures in by_beta.items():
            write_run(tmp_path, method, beta, *figures)
    return tmp_path


def test_the_overview_has_methods_as_rows_and_skews_as_columns(runs):
    report = c2.report(runs)
    assert [line for line in report.tables("markdown", "overview").splitlines() if line.startswith("| ")] == [
        "| Method | β = 0.1 ↑ | β = 0.5 ↑ |",
        "| --- | ---: | ---: |",
        "| C²Prompt | 70.00 | **80.00** |",
        "| Fed-L2P | **75.00** | 60.00 |",
        "| Ridge | - | 50.00 |",
    ]
    assert r"C$^2$Prompt & $70.00$ & {\boldmath$80.00$} \\" in report.tables("latex", "overview")
    assert "c2prompt,70.0,80.0" in report.tables("csv", "overview")
    assert 'class="number best">80.00' in report.page.read_text()


def test_rows_and_columns_are_chosen_and_lower_forgetting_is_better(runs, capsys):
    flags = "--format=markdown --rows Ridge fed_l2p C²Prompt --columns fm faa --code-names"
    assert cli.main(["report", str(runs), *flags.split()]) == 0
    printed = capsys.readouterr().out
    table = "| Method | Seeds | FM ↓ | FAA ↑ |\n| --- | ---: | ---: | ---: |\n| ridge | 1 | **2.00** | 50.00 |\n"
    assert table + "| fed_l2p | 1 | **2.00** | 60.00 |\n| c2prompt | 1 | 3.00 | **80.00** |" in printed
    assert "FAA ↑: final average accuracy" in printed and "AIA" not in printed
    assert "Fed-L2P" not in c2.report(runs, rows="ridge").tables()
    for options, message in [({"rows": ["lorm"]}, "Unknown row"), ({"columns": ["FAAA"]}, "Unknown column")]:
        with pytest.raises(c2.C2PromptError, match=message):
            c2.report(runs, **options)


def test_a_report_names_the_dataset_and_the_settings(runs):
    report = c2.report(runs / "ridge-0.5", runs / "fed_l2p-0.5")
    assert report.tables().startswith("=birds, class-incremental, ") and "β = 0.5" in report.tables().splitlines()[0]
    settings = {row["Setting"]: row["Value"] for row in csv.DictReader(report.tables("csv", "settings").splitlines())}
    assert {"scenario.beta": "0.5", "scenario.clients": "10", "train.epochs": "7"}.items() <= settings.items()
    assert "data.test_share" not in settings


def test_csv_files_keep_their_released_title(runs):
    first = next(csv.DictReader(c2.report(runs).tables("csv", "accuracy").splitlines()))
    assert first["Benchmark"].startswith("folder, class_incremental, ") and first["Benchmark"].endswith(
        "px; scenario.beta=0.1"
    )


def test_a_rows_own_settings_are_listed_and_a_bound_is_never_the_best(runs):
    write_run(runs, "powder", 0.5, 99, method={"temperature": 7.0}, federation={"mode": "central"})
    report = c2.report(*runs.glob("*-0.5"))
    assert "| method.temperature | 7.0 | Powder mode=central |" in report.tables("markdown", "settings")
    assert "| 99.00 |" in report.tables("markdown", "accuracy") and "| **80.00** |" in report.tables(
        "markdown", "accuracy"
    )


def test_every_method_has_a_name_of_its_own():
    assert set(display_names.METHODS) == set(c2.methods.NAMES)
    assert len(set(display_names.METHODS.values())) == len(c2.methods.NAMES)


def test_thirty_curves_get_a_panel_each_and_phases_count_from_one(tmp_path):
    for method in c2.methods.NAMES[:30]:
        write_run(tmp_path, method, 0.5)
    (benchmark,) = benchmarks_of(find_runs([tmp_path]))
    panels = next(comparisons.comparison_plots(benchmark)).figure.axes
    assert len({axes.get_title() for axes in panels}) == len(panels) == 30
    assert panels[0].lines[-1].get_xdata()[0] == 1


def test_the_confusion_matrix_is_that_of_the_predictions(tmp_path):
    (run,) = find_runs([shutil.copytree(SAMPLE, tmp_path / "run")])
    with (run.folder / "predictions.csv").open() as file:
        lines = [line for line in csv.DictReader(file) if line["split"] == "test"]
    for line in lines[::4]:
        line["prediction"] = line["prediction_task_free"] = lines[-1]["label"]
    with (run.folder / "predictions.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, lines[0])
        writer.writeheader()
        writer.writerows(lines)
    (axes, _) = next(plot for plot in run_figures.run_plots(run, "x", 1) if plot.name == "confusion-1").figure.axes
    given = [line["prediction_task_free"] or line["prediction"] for line in lines]
    shown = [label.get_text() for label in axes.get_xticklabels()]
    expected = confusion_matrix([line["label"] for line in lines], given, labels=shown, normalize="true")
    assert not np.allclose(expected, expected.T)
    np.testing.assert_allclose(axes.images[0].get_array(), 100 * expected)
