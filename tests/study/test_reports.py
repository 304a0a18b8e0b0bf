import csv
import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import ttest_rel

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.config import resolve
from tests.colours import colour_config, colours
from tests.pictures import encoded, write_files
from tests.toys import ROOT

pytestmark = pytest.mark.slow

NAMES = ["<b>cat</b>", "R&D", "snake_case", "=1+1", "$x^{$", "猫 [é]"]
RULE_NAME = "=rule_<i>&|%$#\\猫"


def noisy():
    data = colours()
    images = data.images // 4 + np.random.default_rng(0).integers(0, 190, data.images.shape, np.uint8)
    return replace(data, images=images, class_names=NAMES)


def unchanged(uploads):
    return uploads.prompts


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """Three methods and a rule with an awkward name, with a setting to choose on validation data."""
    root, fields = (
        tmp_path_factory.mktemp("swept") / "a_<b>&",
        {"data.validation_share": 0.2, "scenario.max_train_per_class": 5},
    )

    def config(method):
        return colour_config(method, "overlapping")

    options = {"fields": fields, "data": noisy()}
    cells = c2.sweep(
        config, root, methods=["ncm", "ridge"], seeds=range(3), vary={"method.regulariser": [1e-3, 1, 1e3]}, **options
    )
    cells += c2.sweep(config, root, methods=["c2prompt", "fed_coda"], **options)
    unchanged.__name__ = RULE_NAME
    cells += c2.sweep(config, root, methods=["linear"], vary={"aggregator.rule": [unchanged]}, **options)
    shutil.copytree(cells[0].workdir, root / "=cut_<i>&", ignore=shutil.ignore_patterns("results.json", "round-0004"))
    pictures = write_files(
        root.parent / "pictures", {"=a_<b>.png": encoded(noisy().images[0]), "b.png": encoded(noisy().images[50])}
    )
    return cells, c2.report(root, baseline="ncm", images=[pictures])


def rows_of(report, name):
    with (report.page.parent / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def test_settings_are_chosen_on_validation_and_differences_are_paired(swept):
    cells, report = swept

    def averages(method, regulariser, section=None):
        reports = [
            cell.result.report
            for cell in cells
            if (cell.config.method.name, cell.config.method.get("regulariser")) == (method, regulariser)
        ]
        return [(each[section] if section else each)["metrics"]["defined"]["avg"] for each in reports]

    best = max([1e-3, 1, 1e3], key=lambda value: np.mean(averages("ridge", value, "validation")))
    ridge, ncm = averages("ridge", best), averages("ncm", None)
    (row,) = (row for row in rows_of(report, "accuracy") if row["Method"].startswith("ridge"))
    assert (row["Method"], row["Seeds"]) == (f"ridge regulariser={float(best)}", "3")
    assert (float(row["Avg"]), float(row["Avg sd"])) == pytest.approx((np.mean(ridge), np.std(ridge, ddof=1)), abs=1e-4)
    (row,) = (row for row in rows_of(report, "differences") if row["Method"].startswith("ridge"))
    assert (float(row["95 % from"]), float(row["to"])) == pytest.approx(
        ttest_rel(ridge, ncm).confidence_interval(), abs=1e-4
    )
    assert len([row for row in rows_of(report, "validation") if row["Method"].startswith("ridge")]) == 3


def test_every_figure_is_there_three_times(swept):
    report = swept[1]
    kinds = {"phases", "ablation", "losses", "traffic", "holdings", "matrix", "W", "R", "swept", "attention"}
    kinds |= {"time", "clients", "confusion"}
    assert {name.partition("-")[0] for name in report.figures} == kinds
    assert all(
        png.read_bytes()[1:4] + png.with_suffix(".pdf").read_bytes()[1:4] == b"PNGPDF"
        for png in report.figures.values()
    )
    assert (
        report.page.read_text().count('src="data:image/png')
        == report.page.read_text().count("src=")
        == len(report.figures)
    )


def test_names_stay_text_and_unfinished_runs_show(swept):
    report = swept[1]
    assert rows_of(report, "unfinished") == [{"Run": "'=cut_<i>&", "State": "unfinished: 3 of 4 rounds"}]
    assert [row["Unfinished"] for row in rows_of(report, "accuracy") if row["Method"] == "ncm"] == ["1"]
    assert r"| =cut\_&lt;i&gt;&amp; |" in report.tables("markdown")
    assert RULE_NAME in report.tables()


def test_the_latex_compiles(swept, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", swept[1].page.with_name("tables.tex")]
    compiled = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout[-2000:]


def test_the_page_in_a_browser_at_phone_width(swept, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    probe = """onload="const page = this.contentDocument; document.title = JSON.stringify([
        page.documentElement.scrollWidth, [...page.images].filter(image => image.naturalWidth).length,
        page.querySelectorAll('b, i').length, page.body.innerText])" """
    frame = (
        f'<meta charset="utf-8"><iframe width="375" {probe} srcdoc="{html.escape(swept[1].page.read_text())}"></iframe>'
    )
    (tmp_path / "phone.html").write_text(frame)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync"
    command = [
        browser,
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom", (tmp_path / "phone.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    width, drawn, injected, text = json.loads(html.unescape(re.search("<title>(\\[.*?)</title>", dom, re.DOTALL)[1]))
    assert (width <= 375, drawn, injected) == (True, len(swept[1].figures), 0)
    assert all(name in text for name in (RULE_NAME, "=cut_<i>&", "a_<b>&"))


def test_runs_that_differ_in_data_or_protocol_are_not_pooled(tmp_path):
    c2.run(colour_config("ncm"), tmp_path / "plain", data=colours())
    c2.run(colour_config("ncm", seed=1), tmp_path / "other images", data=colours(seed=1))
    c2.run(colour_config("ncm", seed=2, scenario__beta=9), tmp_path / "other skew", data=colours())
    shutil.copytree(tmp_path / "plain", tmp_path / "plain copy")
    shutil.copytree(ROOT / "tests/samples/workdir-format-1", tmp_path / "released")
    write_files(tmp_path, {"broken/results.json": b"{"})
    report = c2.report(tmp_path)
    assert [rows_of(report, f"accuracy-benchmark{number}")[0]["Seeds"] for number in (1, 2, 3, 4)] == ["1"] * 4
    assert all(part in str(report) for part in ("β = 9", "images=", "plain copy repeats", "is damaged"))
    assert "swept-scenario.beta" in report.figures


@pytest.mark.parametrize(
    ("name", "changes", "images", "expected"),
    [
        ("cifar100", {}, 60_000, "97.32"),
        ("cifar100_fcil", {"scenario": {"beta": 0.05}}, 60_000, "83.25"),
        ("cifar100", {}, 11_000, None),
        ("cifar100", {"backbone": {"name": "facebook/dinov2-small"}}, 60_000, None),
        ("cifar100", {"train": {"epochs": 1}}, 60_000, None),
        ("cifar100_fcil", {"scenario": {"beta": 0.2}}, 60_000, None),
    ],
)
def test_the_papers_rows_appear_only_under_its_protocol(name, changes, images, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("c2prompt_jax.study.reports._plots", lambda benchmark: [])
    stored, config = json.loads((ROOT / "tests/samples/workdir-format-1/results.json").read_text()), c2.get_config(name)
    config.update(changes)
    stored["config"], stored["provenance"]["dataset"] = resolve(config).to_dict(), {"fingerprint": "", "images": images}
    (tmp_path / "results.json").write_text(json.dumps(stored))
    found = [
        row.get("Avg", row.get("FAA"))
        for row in rows_of(c2.report(tmp_path), "accuracy")
        if "C²Prompt (the paper's)" in row["Method"]
    ]
    assert found == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("{}/missing", "does not exist"),
        ("{}/empty", "holds no run"),
        ("{} --baseline=powder", "Unknown baseline"),
        ("{} --compare c2prompt", "no images"),
    ],
)
def test_a_bad_report_gets_one_message(flags, message, tmp_path, capsys):
    (tmp_path / "empty").mkdir()
    shutil.copytree(ROOT / "tests/samples/workdir-format-1", tmp_path / "run")
    assert cli.main(["report", *flags.format(tmp_path).split()]) == 1
    assert message in capsys.readouterr().err


def test_forks_say_so_and_those_of_other_origins_stay_apart(tmp_path):
    for seed, rate in enumerate((0.5, 1.0)):
        config = colour_config("linear", seed=seed, runtime__keep_rounds=1)
        c2.run(config, tmp_path / f"origins/{seed}", c2.aggregation.fedavgm(rate), data=colours())
        c2.fork(tmp_path / f"origins/{seed}", 1, tmp_path / f"forks/{seed}", c2.aggregation.median(), data=colours())
    labels = [row["Method"] for row in rows_of(c2.report(tmp_path / "forks"), "accuracy")]
    assert sorted(labels) == [
        f"linear rule=median, forked at round=1, earlier rule=fedavgm [{seed}]" for seed in (0, 1)
    ]


def test_a_report_replaces_its_own_files_and_no_others(tmp_path):
    run = shutil.copytree(ROOT / "tests/samples/workdir-format-1", tmp_path / "run")
    with pytest.raises(c2.C2PromptError, match=r"tables\.tex there would be lost"):
        c2.report(run, output=write_files(tmp_path / "paper", {"tables.tex": b"mine"}))
    folder = write_files(c2.report(run).page.parent, {"notes.txt": b"mine"})
    (run / "results.json").unlink()
    c2.report(run)
    assert {file.name for file in folder.rglob("*.*") if file.suffix in (".csv", ".txt", ".png")} == {
        "unfinished.csv",
        "notes.txt",
    }
