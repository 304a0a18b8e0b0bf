"""Runs with evaluation.test=false, and their reports."""

import numpy as np
import pytest
from scipy.stats import ttest_rel

import c2prompt_jax as c2
from c2prompt_jax.backends.vmap.evaluation import Evaluator
from c2prompt_jax.data.catalogue import Split
from tests.colours import colour_config
from tests.study.test_reports import noisy, rows_of

BLIND = {"data__validation_share": 0.2, "evaluation__test": False}


@pytest.mark.parametrize("scenario", ["overlapping", "domains"])
def test_no_test_image_is_looked_at(scenario, monkeypatch, capsys):
    config, seen, guess = colour_config("ncm", scenario, runtime__quiet=False, **BLIND), set(), Evaluator.guess

    def watched(self, questions, rows, **options):
        seen.update(self._data.catalogue.splits[rows].tolist())
        return guess(self, questions, rows, **options)

    monkeypatch.setattr(Evaluator, "guess", watched)
    blind = c2.run(config, data=noisy())
    printed = capsys.readouterr().out
    assert seen == {Split.VALIDATION}
    assert "Validation" in printed and "Test," not in printed
    assert np.isnan(blind.accuracy).all() and blind.metrics["defined"]["avg"] is None

    config.evaluation.test = True
    assert blind.report["validation"] == c2.run(config, data=noisy()).report["validation"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data__validation_share": 0}, "needs validation images"),
        ({"evaluation__references": True}, "need evaluation.test"),
    ],
)
def test_what_needs_test_images_is_refused(changes, message):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(colour_config("ncm", **BLIND | changes), data=noisy())


def test_an_earlier_run_without_validation_images_is_refused(tmp_path):
    c2.run(colour_config("ncm"), tmp_path, data=noisy())
    with pytest.raises(c2.C2PromptError, match="those of any earlier run too"):
        c2.run(colour_config("ncm", origin__workdir=str(tmp_path), **BLIND), data=[noisy(), noisy()])


def test_a_report_pairs_every_setting_on_validation_images(tmp_path):
    config = colour_config("ridge", "overlapping", **BLIND)
    cells = c2.sweep(config, tmp_path, seeds=range(3), vary={"method.regulariser": [1e-3, 1e3]}, data=noisy())
    config.evaluation.test = True
    c2.run(config, tmp_path / "tested", data=noisy())
    weak, strong = np.reshape(
        [cell.result.report["validation"]["metrics"]["defined"]["avg"] for cell in cells], (3, 2)
    ).T

    report = c2.report(tmp_path)
    (row,) = rows_of(report, "differences-benchmark1")
    interval = float(row["95 % from"]), float(row["to"])
    assert interval == pytest.approx(ttest_rel(strong, weak).confidence_interval(), abs=1e-4)
    assert row["Benchmark"].endswith("on validation images")
    assert [row["Seeds"] for row in rows_of(report, "accuracy-benchmark2")] == ["1"]
    assert "MB up" in report.tables(only="cost") and "MB up" not in report.tables(only=["accuracy"])
    with pytest.raises(c2.C2PromptError, match="Unknown table"):
        report.tables(only="costs")
