"""Your own images in every scenario."""

import pytest

import c2prompt_jax as c2
from tests.layouts import CLASSES, FLAT, LABELS, PIXELS, ROWS, images, run_on
from tests.pictures import encoded, picture, prepared, write_files


@pytest.mark.parametrize(("classes", "tasks"), [(3, 1), (5, 2), (24, 10)])
def test_the_class_incremental_scenario_sizes_itself(tmp_path, classes, tasks):
    write_files(
        tmp_path / "data",
        {f"{row % classes}/{row}.png": encoded(picture(row, row // 10)) for row in range(4 * classes)},
    )
    report = run_on(tmp_path / "data", tmp_path / "run", "scenario.name=Class-Incremental")
    assert (len(report["tasks"]), report["task_known"]) == (tasks, False)
    assert sorted(label for task in report["tasks"] for label in task["classes"]) == list(range(classes))


def test_the_domain_scenario_reads_domains_from_folders_or_a_column(tmp_path):
    rows = [(row, name, ("art", "photo")[row // 18]) for row, name, _ in ROWS]
    table = "".join(f"img/{row}.png,{name},{domain}\n" for row, name, domain in rows)
    layouts = [images("{split}/images/{name}/{row}.png", rows), images("{split}/{split}/{name}/{row}.png", rows)]
    layouts.append(images("art/images/{name}/{row}.png", rows[:18]) | images("photo/{name}/{row}.png", rows[18:]))
    layouts.append(FLAT | {"a.csv": f"path,label,domain\n{table}".encode()})
    reports = [
        run_on(write_files(tmp_path / str(index), files), tmp_path / f"run{index}", "scenario.name=domains")
        for index, files in enumerate(layouts)
    ]
    assert (reports[0]["class_names"], len(reports[0]["accuracy"])) == (list(CLASSES), 2)
    assert len({report["provenance"]["data_fingerprint"] for report in reports}) == 1
    assert "folders inside them (bag, coat, shoe)" in prepared(tmp_path / "0")[1]


def test_a_scenario_can_be_swept_and_other_configs_point_to_folder(tmp_path):
    fields = {
        "data.path": str(write_files(tmp_path / "data", images("{name}/{row}.png"))),
        "backbone.name": "random:tiny",
    }
    vary = {"scenario.name": ["overlapping", "class_incremental"]}
    cells = c2.sweep(
        "folder", tmp_path / "runs", methods=["ncm"], vary=vary, fields=fields | {"backbone.image_size": 8}
    )
    assert [cell.result.report["task_known"] for cell in cells] == [True, False]
    with pytest.raises(c2.C2PromptError, match="--config=folder takes any"):
        c2.get_config("quickstart", scenario="domains")


def test_a_site_with_only_test_rows_is_held_out(tmp_path):
    table = "".join(f"img/{row}.png,{name},w{row // 9},{split}\n" for row, name, split in ROWS)
    write_files(tmp_path, FLAT | {"writers.csv": f"path,label,client,split\n{table}".encode()})
    report = run_on(tmp_path / "writers.csv", tmp_path / "run")
    assert [task["name"] for task in report["tasks"]] == [f"site w{site}, phase 0" for site in range(3)]
    hits = c2.load(tmp_path / "run").predict(PIXELS[27:]) == LABELS[27:]
    assert report["held_out"] == {"name": "w3", "images": 9, "accuracy": [pytest.approx(100 * hits.mean())]}
