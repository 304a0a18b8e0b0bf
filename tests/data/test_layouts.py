"""Datasets as they are handed out. The same pixels and labels give the same run in every layout."""

import os
from collections import Counter

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.data.catalogue import Split
from tests.colours import colour_config
from tests.layouts import (
    CLASSES,
    FLAT,
    LABELS,
    PIXELS,
    PNG,
    ROWS,
    WITH_A_SPLIT,
    WITHOUT_A_SPLIT,
    by_split,
    hub_file,
    images,
    lines,
    npz,
    read,
)
from tests.pictures import archived, prepared, write_files


@pytest.mark.parametrize("layout", [*WITHOUT_A_SPLIT, *WITH_A_SPLIT])
def test_every_layout_gives_the_run_of_the_same_arrays(layout, tmp_path):
    path, files = (WITHOUT_A_SPLIT | WITH_A_SPLIT)[layout]
    parts = [slice(27), slice(27, None)] if layout in WITH_A_SPLIT else [slice(None)]
    expected = prepared(arrays=c2.Arrays(*(array[part] for part in parts for array in (PIXELS, LABELS))))[0]
    found = prepared(write_files(tmp_path / "data", files) / path)[0]
    assert (found.fingerprint, found.dataset) == (expected.fingerprint, expected.dataset)
    assert found.catalogue.class_names in (CLASSES, ("0", "1", "2"))
    if not path and "Hub" not in layout:
        write_files(tmp_path, {"data.zip": archived({f"top/{name}": each for name, each in files.items()}, "zip")})
        assert prepared(tmp_path / "data.zip")[0].fingerprint == expected.fingerprint


def test_classes_get_the_names_that_come_with_the_data(tmp_path):
    numbered = images("{name}/{row}.png") | by_split("{split}.txt", "{name}/{row}.png {label}")
    for name, files in ("hub", WITH_A_SPLIT["the Hub"][1]), ("cub", WITH_A_SPLIT["CUB"][1]), ("lists", numbered):
        assert read(tmp_path / name, files)[0].class_names == CLASSES
    tiny = WITH_A_SPLIT["Tiny-ImageNet"][1] | {"words.txt": b"bag\tsack, poke\ncoat\twrap\nshoe\twrap\n"}
    assert read(tmp_path / "tiny", tiny)[0].class_names == ("sack", "wrap (coat)", "wrap (shoe)")


@pytest.mark.parametrize(
    "columns", ["path=id_code,label=diagnosis", "ID_code,Diagnosis", {"label": "diagnosis", "path": "id_code"}]
)
def test_unusual_columns_are_listed_and_can_be_named(tmp_path, columns):
    files = (
        images("scans/{row}.png")
        | {f"masks/{row}.png": PNG[row - 1] for row in range(36)}
        | {"t.csv": lines("{row},{label}", "id_code,diagnosis")}
    )
    with pytest.raises(c2.C2PromptError, match=r"columns are id_code, diagnosis.*data\.columns.*data\.image_folder"):
        read(tmp_path, files, "t.csv")
    with pytest.raises(c2.C2PromptError, match=r"may be masks/0\.png, scans/0\.png.*data\.image_folder"):
        read(tmp_path, files, "t.csv", data__columns=columns)
    for path, folder in ("t.csv", "scans"), ("", "scans"), ("t.csv", tmp_path / "scans"):
        catalogue = read(tmp_path, files, path, data__columns=columns, data__image_folder=folder)[0]
        assert np.bincount(catalogue.labels).tolist() == [12] * 3


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        (images("cars_{split}/cars_{split}/{row}.png"), "", "table of labels"),
        (images("{split}/images/{row}.png"), "", "table of labels"),
        (images("{split}/{split} {name}/{row}.png"), "", "No class of the test images"),
        (FLAT | {"a.csv": b"", "b.csv": b""}, "", r"several files.*a\.csv, b\.csv.*data\.path"),
        (FLAT | {"a.csv": lines("{row},{name},{trains}", "image,class,category")}, "a.csv", "disagree.*data.columns"),
        (FLAT | {"a.csv": lines("{row},1,{trains}", "image,sunny,warm")}, "a.csv", "marks sunny and warm on line 2"),
        ({"a.csv": lines("{row}.png,{name}", "path,label")}, "a.csv", r"None of the images.*data\.image_folder"),
        (FLAT | {"a.csv": lines("{row},{name}", "path,label", "0,")}, "a.csv", "no label on line 2.*write NA"),
        (FLAT | {"a.txt": lines("img/{row}.png {label}") + b"img/0.png\n"}, "a.txt", "Line 37 "),
        (FLAT | {"a.txt": lines("img/{row}.png {label} 1 1")}, "a.txt", "Line 1 .*one label"),
        (FLAT | {"a.txt": lines("img/{row}.png")}, "a.txt", "neither labels nor paths in class folders"),
        (FLAT | {"a.jsonl": b'{"path": "img/0.png", "label": 1}\n[3]\n'}, "a.jsonl", "Line 2 "),
        ({"a.npz": npz(scans=PIXELS, kinds=LABELS)}, "a.npz", r"has the arrays scans, kinds.*data\.columns"),
        ({"a.npz": npz(images=PIXELS, labels=np.ones((36, 14)))}, "a.npz", "not one-hot"),
        ({"a.npz": npz(images=PIXELS, labels=LABELS.astype(object))}, "a.npz", "pickled objects are never opened"),
        ({"a.npz": b"PK"}, "a.npz", "Cannot read"),
        ({"train.parquet": b"version https://git-lfs"}, "", "git lfs pull"),
        ({f"{size}/train.parquet": hub_file(range(9)) for size in "SL"}, "", r"several sets.*data\.path"),
        (images("images/{row}.png") | images("annotations/trimaps/{row}.png"), "", "kinds of files"),
        (FLAT | {"a.txt": lines("pet_{row} {label} 1 1")}, "a.txt", "Line 1 .*one label"),
        (FLAT | {"a.csv": lines("{row},0,{trains}", "image,biopsied,kept")}, "a.csv", "9 rows mark none"),
        (
            FLAT | {"train.csv": lines("{row},{name}", "id,label"), "test.csv": b"id,label\n0,coat"},
            "",
            "bag in one split",
        ),
        ({"a.npz": npz(images=np.uint8(1), labels=LABELS)}, "a.npz", "must be an array or a list"),
        ({"a.mat": b""}, "a.mat", "neither a folder"),
    ],
)
def test_what_is_unclear_is_refused_with_its_remedy(tmp_path, files, path, message):
    with pytest.raises(c2.C2PromptError, match=message):
        read(tmp_path, files, path)


def test_what_is_passed_over_is_said(tmp_path, capsys):
    folders = images("{name}/{row}.png")
    assert "If meta.csv has other labels" in read(tmp_path / "a", folders | {"meta.csv": b"a,b"})[1]
    two_sets = by_split("{split}1.txt", "{name}/{row}.png") | by_split("{split}2.txt", "{name}/{row}.png")
    assert "A split is drawn, although test1.txt" in read(tmp_path / "b", folders | two_sets)[1]
    assert "test.csv lies beside" in read(tmp_path / "c", WITH_A_SPLIT["a table for each split"][1], "train.csv")[1]
    assert "3 images are unlabelled" in read(tmp_path / "d", *WITHOUT_A_SPLIT["missing labels"][::-1])[1]
    assert cli.main(["data", "--config=folder", f"--config.data.path={tmp_path / 'a'}"]) == 0
    assert (
        "Read 36 images of 3 classes (bag, coat, shoe) from class folders.\n"
        "36 images come with no split, so 6 are drawn" in capsys.readouterr().out
    )


def test_labels_that_only_look_missing_or_alike_can_be_kept(tmp_path):
    def table(*labels):
        return FLAT | {
            "a.csv": b"path,label\n"
            + "".join(f"img/{row}.png,{labels[row % len(labels)]}\n" for row in range(36)).encode()
        }

    assert read(tmp_path, table("None", "mild", "severe"), "a.csv")[0].class_names == ("mild", "None", "severe")
    spellings = table("1", "1.0", "1.0000e+00", "１", "20", "2.0e+01", "#REF!")
    assert read(tmp_path, spellings, "a.csv")[0].class_names == ("1", "20")
    assert len(read(tmp_path, table("1", "1.000", "10", "10.000"), "a.csv")[0].class_names) == 4
    headerless = FLAT | {"a.csv": lines("img/{row}.png,{name}").replace(b"bag", b"file")}
    assert read(tmp_path, headerless, "a.csv")[0].class_names == ("coat", "file", "shoe")
    assert read(tmp_path, table("1.1", "1.10", "01"), "a.csv")[0].class_names == ("01", "1.1", "1.10")
    assert read(tmp_path, table("NA", "EU", "?"), "a.csv", data__missing="?")[0].class_names == ("EU", "NA")
    catalogue, notes = read(tmp_path, table(*"ABCabc"), "a.csv")
    assert len(catalogue.class_names) == 3
    assert "a, b, c. To keep them apart, set data.case_sensitive" in notes
    apart = read(tmp_path, table(*"ABCabc"), "a.csv", data__case_sensitive=True, data__exclude="b")[0]
    assert apart.class_names == tuple("AaBCc")


def test_excluded_classes_leave_no_trace(tmp_path):
    files, background = images("{name}/{row}.png"), {"BACKGROUND_Google/0.png": b"Not even an image."}
    with_it = prepared(write_files(tmp_path / "a", files | background), data__exclude="background google")[0]
    assert with_it.fingerprint == prepared(write_files(tmp_path / "b", files))[0].fingerprint
    with pytest.raises(c2.C2PromptError, match=r"Unknown class in data\.exclude 'cot'\. Did you mean coat"):
        prepared(tmp_path / "b", data__exclude="cot")
    numbered = c2.Arrays(PIXELS, LABELS, class_names=["1", "2", "3"])
    catalogue = prepared(arrays=numbered, data__exclude="1")[0].catalogue
    assert (catalogue.class_names, catalogue.class_keys) == (("2", "3"), None)
    assert "Bag" not in prepared(name="fashion_mnist_small", data__exclude="bag")[0].catalogue.class_names


@pytest.mark.parametrize(
    "pattern", ["{name}/images/{row}.png", "{split}/{name}/{row}.png", "{split}/{name}/images/{row}.png"]
)
def test_a_class_may_be_named_train(tmp_path, pattern):
    rows = [(row, name.replace("shoe", "train"), split) for row, name, split in ROWS]
    assert read(tmp_path, images(pattern, rows))[0].class_names == ("bag", "coat", "train")


def test_a_train_folder_that_may_be_either_is_decided_by_a_field(tmp_path):
    files = images(
        "{name}/{row}.png", [(row, f"train/{row % 2}" if row % 3 else f"other{row % 2}", _) for row, _, _ in ROWS]
    )
    with pytest.raises(c2.C2PromptError, match=r"data\.layout=splits or data\.layout=classes"):
        read(tmp_path, files)
    assert read(tmp_path, files, data__layout="classes")[0].class_names == ("other0", "other1", "train")
    assert read(tmp_path, files, data__layout="splits")[0].class_names == ("0", "1")


def test_odd_folder_names_are_whole_classes_and_are_reported(tmp_path):
    names = {"bag": os.fsdecode("café".encode("latin-1")), "coat": "AC\\DC", "shoe": "shoe"}
    write_files(tmp_path / "data", images("{name}/{row}.png", [(row, names[name], split) for row, name, split in ROWS]))
    config = colour_config("ncm", data__path=str(tmp_path / "data"), scenario__phases=1)
    assert c2.run(config, tmp_path / "run").report["class_names"] == ["AC\\DC", "café", "shoe"]
    results = tmp_path / "run/results.json"
    results.write_text(results.read_text().replace("\\u00e9", "\\udce9"))  # As an earlier release stored it.
    assert c2.report(tmp_path / "run").page.exists()
    write_files(tmp_path, {"windows.zip": archived(images("top\\{name}\\{row}.png"), "zip")})
    assert prepared(tmp_path / "windows.zip")[0].catalogue.class_names == CLASSES


def test_three_splits_of_arrays_stay_three(tmp_path):
    parts = {"train": slice(18), "val": slice(18, 27), "test": slice(27, 36)}
    arrays = {
        f"{split}_{name}": each[part]
        for split, part in parts.items()
        for name, each in (("images", PIXELS), ("labels", LABELS))
    }
    catalogue = read(tmp_path, {"a.npz": npz(**arrays)}, "a.npz")[0]
    assert Counter(catalogue.splits.tolist()) == {Split.TRAIN: 18, Split.VALIDATION: 9, Split.TEST: 9}
