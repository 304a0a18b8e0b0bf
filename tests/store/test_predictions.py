"""`predictions.csv` lists the split, and gives the run's figures again."""

import csv

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

import c2prompt_jax as c2
from tests.colours import colour_config, colours

NAMES = ["=red", "green, light", "blå", "cyan", "magenta", "yellow"]


def lines_of(workdir):
    with (workdir / "predictions.csv").open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def test_every_file_is_listed_once_and_the_confusion_matrix_gives_the_recall(tmp_path):
    data = colours()
    for row, (image, label) in enumerate(zip(data.images, data.labels, strict=True)):
        (tmp_path / "images" / NAMES[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(tmp_path / "images" / NAMES[label] / f"{row}.png")
    changes = {"data__validation_share": 0.1, "scenario__max_train_per_class": None, "train__learning_rate": 1e-3}
    report = c2.run(colour_config("linear", data__path=str(tmp_path / "images"), **changes), tmp_path / "run").report
    lines = lines_of(tmp_path / "run")
    assert sorted(int(line["image"].rpartition("/")[2].removesuffix(".png")) for line in lines) == list(range(240))
    assert all(line["label"].lstrip("'") in line["image"] for line in lines)
    assert not any(cell.startswith("=") for line in lines for cell in line.values())

    for split, section in ("test", report), ("validation", report["validation"]):
        pairs = (
            [line[name].lstrip("'") for line in lines if line["split"] == split] for name in ("label", "prediction")
        )
        matrix = confusion_matrix(*pairs, labels=report["class_names"], normalize="true")
        assert 100 * matrix.diagonal() == pytest.approx(np.ravel(section["recall"])) and matrix.diagonal().min() < 1
    held = [
        sum(line["split"] == "train" and (line["task"], line["client"]) == ("1", str(client)) for line in lines)
        for client in report["tasks"][1]["clients"]
    ]
    assert held == np.sum(report["tasks"][1]["train_counts"], 1).tolist()


def test_both_ways_of_scoring_are_kept(tmp_path):
    report = c2.run(colour_config("linear", "overlapping", train__learning_rate=1e-3), tmp_path, data=colours()).report
    tested = [line for line in lines_of(tmp_path) if line["split"] == "test"]
    for column, section in ("prediction", report), ("prediction_task_free", report["task_free"]):
        assert 100 * np.mean([line[column] == line["label"] for line in tested]) == pytest.approx(
            section["pooled_accuracy"][-1]
        )


def test_no_test_image_is_listed_when_none_is_looked_at(tmp_path):
    c2.run(colour_config("ncm", data__validation_share=0.2, evaluation__test=False), tmp_path, data=colours())
    assert {line["split"] for line in lines_of(tmp_path)} == {"train", "validation"}
