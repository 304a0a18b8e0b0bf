"""Folders, archives, tables and arrays, as people really save them."""

import os
import struct
import unicodedata
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.data import store
from c2prompt_jax.data.catalogue import Split
from tests.pictures import archived, encoded, picture, prepared, write_files
from tests.toys import launch, toy_config

CLASSES = ("bag", "café au lait", "coat", "shoe")
PICTURES = {(name, index): picture(label, index) for label, name in enumerate(CLASSES) for index in range(10)}
CLEAN = {f"{name}/{index}.png": encoded(image) for (name, index), image in PICTURES.items()}
CLUTTER = {
    ".DS_Store": b"x",
    "bag/._0.png": b"x",
    "__MACOSX/bag/1.png": b"x",
    "coat/Thumbs.db": b"x",
    ".ipynb_checkpoints/a.png": b"",
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return prepared(write_files(tmp_path_factory.mktemp("clean"), CLEAN))[0]


def with_palette(image):
    """The same pixels, under indices that differ from them."""
    palette = Image.fromarray(255 - image).convert("P")
    palette.putpalette([255 - level for level in range(256) for _ in range(3)])
    return palette


def saved_another_way(image, index):
    grey, turned = Image.fromarray(image), Image.Exif()
    turned[0x0112] = 6
    return [
        ("jpg", encoded(grey.convert("RGB"))),
        ("WEBP", encoded(grey, "WEBP", lossless=True)),
        ("Bmp", encoded(grey, "BMP")),
        ("tiff", encoded(grey.convert("CMYK"), "TIFF")),
        ("PNG", encoded(with_palette(image))),
        ("png", encoded(grey.convert("RGBA"))),
        ("png", encoded(image.astype(np.uint16) * 257)),
        ("tif", encoded((image.astype(np.uint16) * 257).astype(">u2"), "TIFF")),
        ("png", encoded(np.rot90(image), exif=turned)),
        ("png", encoded(np.stack([0 * image, 255 - image], axis=-1))),
    ][index]


def test_the_same_pixels_give_the_same_run(clean, tmp_path):
    files = dict(CLUTTER)
    for (name, index), image in PICTURES.items():
        extension, content = saved_another_way(image, index)
        files[unicodedata.normalize("NFD", f"{name}/my photo é {99 - index}.{extension}")] = content
    messy, notes = prepared(write_files(tmp_path / "my pictures", files))
    in_memory = c2.Arrays(np.stack(list(PICTURES.values())), [name for name, _ in PICTURES])
    assert (messy.fingerprint, messy.catalogue.class_names, notes) == (clean.fingerprint, CLASSES, "")
    assert prepared(arrays=in_memory)[0].fingerprint == clean.fingerprint
    as_palettes = [with_palette(image) for image in PICTURES.values()]
    assert prepared(arrays=c2.Arrays(as_palettes, in_memory.labels))[0].fingerprint == clean.fingerprint
    loaded = [data.store.load(data.plan.tasks[0].test, data.centre, (12, 12)) for data in (clean, messy)]
    assert (loaded[0] == loaded[1]).all()


@pytest.mark.parametrize("kind", ["zip", "tar", "tar.gz"])
def test_an_archive_is_read_in_place(clean, tmp_path, kind):
    files = {f"wrapper/{name}": content for name, content in CLEAN.items()} | CLUTTER | {"../../escape.txt": b"x"}
    content, path = archived(files, kind), tmp_path / "a/b" / f"images.{kind.upper()}"
    write_files(path.parent, {path.name: content})
    assert prepared(path)[0].fingerprint == clean.fingerprint
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [path]
    path.write_bytes(content[: len(content) // 1024 * 512])
    with pytest.raises(c2.C2PromptError, match="cut off or damaged"):
        prepared(path)


def test_classes_match_across_splits_by_name(tmp_path):
    files = {
        f"Train/{name}/{index}.png" if index < 8 else f"VAL/{name.upper()}/{index}.png": encoded(image)
        for (name, index), image in PICTURES.items()
        if index < 8 or name != "bag"
    }
    data, notes = prepared(
        write_files(tmp_path, files | {"VAL/COAT/copy.bmp": encoded(PICTURES["coat", 0], "BMP"), "read me.txt": b""})
    )
    assert data.catalogue.class_names == CLASSES
    assert np.bincount(data.catalogue.labels[data.catalogue.rows(Split.TEST)]).tolist() == [0, 2, 3, 2]
    assert "Train/coat/0.png = VAL/COAT/copy.bmp" in notes
    assert "read me.txt" in notes


@pytest.mark.parametrize(
    "folders", [("seg_train/seg_train", "seg_test/seg_test"), ("all/Training Set", "all/Test Set")]
)
def test_split_folders_under_longer_names(tmp_path, folders):
    files = {f"{folders[index >= 8]}/{name}/{index}.png": encoded(image) for (name, index), image in PICTURES.items()}
    catalogue = prepared(write_files(tmp_path, files))[0].catalogue
    assert (catalogue.class_names, np.bincount(catalogue.splits).tolist()) == (CLASSES, [32, 8])


def test_a_class_may_be_called_train(tmp_path):
    files = {name.replace("shoe", "train").replace("coat", "test tube"): content for name, content in CLEAN.items()}
    assert prepared(write_files(tmp_path, files))[0].catalogue.class_names[2:] == ("test tube", "train")


def test_classes_one_level_down_are_pointed_out(tmp_path):
    files = {f"{'photo' if '1' in name else 'sketch'}/{name}": content for name, content in CLEAN.items()}
    assert "If you meant the folders inside them (bag," in prepared(write_files(tmp_path, files))[1]


def test_every_unreadable_image_is_named_at_once(tmp_path):
    jpeg, header = (
        encoded(picture(0, 0).repeat(9, 0), "JPEG"),
        b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 0, 0, 0, 0),
    )
    huge = CLEAN["bag/0.png"][:12] + header + struct.pack(">I", zlib.crc32(header)) + CLEAN["bag/0.png"][33:]
    broken = {
        "bag/empty.jpg": b"",
        "coat/cut.jpg": jpeg[: len(jpeg) * 3 // 4],
        "coat/cut.png": CLEAN["bag/0.png"][:150],
    }
    with pytest.raises(c2.C2PromptError) as caught:
        prepared(write_files(tmp_path, CLEAN | broken | {"shoe/page.png": b"<html>", "shoe/huge.png": huge}))
    assert all(
        name in str(caught.value) for name in [*broken, "page.png", "huge.png: it has more than the limit of 250"]
    )


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": CLEAN["bag/0.png"]}, "no images in folders"),
        (dict.fromkeys(["train/a.png", "test/b.png"], CLEAN["bag/0.png"]), "named by class"),
        ({"bag/0.png": CLEAN["bag/0.png"]}, "only one class"),
    ],
)
def test_a_folder_without_classes_is_explained(tmp_path, files, message):
    with pytest.raises(c2.C2PromptError, match=message):
        prepared(write_files(tmp_path, files))


@pytest.mark.parametrize("seed", range(4))
def test_groups_and_identical_images_never_straddle_a_split(seed):
    random = np.random.default_rng(seed)
    labels, groups = np.repeat([0, 1, 2], 60), random.integers(0, 120, 180)
    sources = labels * 100 + np.tile(np.arange(60) % 54, 3)
    arrays = c2.Arrays([picture(source // 100, source % 100) for source in sources], labels, groups=groups)
    first, again, other = (
        prepared(arrays=arrays, data__validation_share=0.2, seed=run_seed, data__split_seed=split_seed)[
            0
        ].catalogue.splits
        for run_seed, split_seed in ((0, seed), (1, seed), (0, seed + 9))
    )
    assert (first == again).all()
    assert (first != other).any()
    for keys in (groups, sources):
        assert all(len(set(first[keys == key])) == 1 for key in keys)
    assert np.abs(np.bincount(labels[first == Split.TEST]) - 12).max() <= 3


def table(extra=lambda name, index: [], header="path,label"):
    return [
        header.split(","),
        *([f"{name}/{index}.png", name, *map(str, extra(name, index))] for name, index in PICTURES),
    ]


def write_table(folder, rows, separator=",", ending="\n", encoding="utf-8"):
    write_files(folder, CLEAN | {"images.csv": "".join(separator.join(row) + ending for row in rows).encode(encoding)})
    return folder / "images.csv"


def test_a_spreadsheets_table_gives_the_same_run(clean, tmp_path):
    rows = [
        [" Label ", "PATH", "Notes", ""],
        *([label, path.replace("/", "\\"), "a, b", ""] for path, label in table()[:0:-1]),
    ]
    messy = [["My images"], [], *rows[:9], ["", "", ""], [], *rows[9:]]
    assert prepared(write_table(tmp_path, table()))[0].fingerprint == clean.fingerprint
    assert prepared(write_table(tmp_path, messy, ";", "\r\n", "utf-8-sig"))[0].fingerprint == clean.fingerprint


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (table(header="scan,finding"), "no header row"),
        (table(lambda name, index: ["train" if index else ""], "path,label,split"), "no split on line 2, 12"),
        (table(lambda name, index: ["holdout"], "path,label,split"), "Line 2 .* 'holdout'. Write train, test or val"),
        (table(lambda name, index: ["spring"], "path,label,phase"), "Write a whole number"),
        (table(lambda name, index: ["x"]), "more cells than the header"),
        ([*table(), ["gone.png", "bag"]], "gone.png: no such file"),
    ],
)
def test_an_unclear_table_is_explained(tmp_path, rows, message):
    with pytest.raises(c2.C2PromptError, match=message):
        prepared(write_table(tmp_path, rows))


@pytest.mark.slow
def test_a_real_federation_keeps_every_row_at_its_site(tmp_path):
    def placed(name, index):
        site, year = ("Site 10", 2021) if name == "shoe" or index % 2 else ("site 2", 2020 + (name == "coat"))
        return ["test" if index >= 7 else "train", site, year, f"patient {index // 3}"]

    path = write_table(tmp_path, table(placed, "path,label,split,client,phase,group"))
    data, notes = prepared(path)
    held = [
        (task.name, list(task.train), task.first_phase, len(task.classes), len(task.all_train), len(task.test))
        for task in data.plan.tasks
    ]
    assert held == [
        ("site site 2, phase 2020", [0], 0, 2, 8, 2),
        ("site site 2, phase 2021", [0], 1, 1, 4, 1),
        ("site Site 10, phase 2021", [1], 1, 4, 16, 9),
    ]
    assert "1 groups are in more than one split" in notes

    def poisons_the_absent(uploads):
        return {
            name: leaf / uploads.active.reshape(-1, *[1] * (leaf.ndim - 1)) for name, leaf in uploads.prompts.items()
        }

    result = c2.run(toy_config("powder", data__name="folder", data__path=path), tmp_path / "run", poisons_the_absent)
    recall = result.report["recall"][2]
    assert result.accuracy[1, 1] == 100
    assert result.report["balanced_accuracy"][1][2] == pytest.approx(np.mean(recall))
    assert result.accuracy[1, 2] == pytest.approx(np.average(recall, weights=[2, 2, 2, 3]))
    assert c2.load(tmp_path / "run").logits(PICTURES["bag", 0][None], 0).shape == (1, 2)


def test_images_are_decoded_once_whatever_happens_to_the_cache(tmp_path, monkeypatch):
    decoded, decode = Counter(), store.decode
    monkeypatch.setattr(store, "decode", lambda content: decoded.update([content]) or decode(content))
    first, moved = (write_files(tmp_path / name, CLEAN) for name in ("first", "moved"))

    def load(path, **changes):
        data = prepared(path, runtime__cache_dir=tmp_path / "cache", train__augment="crop", **changes)[0]
        return data.store.load(data.plan.tasks[0].test, data.centre, (data.centre.size,) * 2)

    expected = load(first)
    assert (load(moved) == expected).all()
    assert sorted(decoded.values()) == [1] * 40

    for pack in (tmp_path / "cache").rglob("*.pack"):
        os.truncate(pack, pack.stat().st_size - 9)
    with ThreadPoolExecutor(3) as jobs:
        assert all((images == expected).all() for images in jobs.map(load, [first] * 3))
    assert load(first, backbone__image_size=16).shape[1] == 16


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (c2.Arrays(np.zeros((4, 9, 9, 3)), [0, 1, 0, 1]), "must be uint8"),
        (c2.Arrays(np.zeros((4, 3, 9, 9), np.uint8), [0, 1, 0, 1]), "channels last"),
        (c2.Arrays(np.zeros((4, 9, 9, 3), np.uint8), [0, 1]), "one entry for each of the 4 images"),
        (c2.Arrays(np.zeros((4, 9, 9, 3), np.uint8), [0, 1, 2, 0], class_names="ab"), "whole numbers below"),
        (c2.Arrays(np.zeros((4, 9, 9, 3), np.uint8), [0, 1, 0, 1]), "No image can be set aside"),
    ],
)
def test_wrong_arrays_are_explained(arrays, message):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.run(toy_config(scenario__classes_per_task=None), data=arrays)


def test_the_data_command_summarises_without_training(tmp_path, capsys):
    write_files(tmp_path, {name.replace("bag", "[bold]bag"): content for name, content in CLEAN.items()})
    assert cli.main(["data", "--config=folder", f"--config.data.path={tmp_path}"]) == 0
    output = capsys.readouterr().out
    assert "40 images of 4 classes: [bold]bag, café au lait" in output
    assert "test: 8 images, 2 to 2 in a class" in output


def test_names_that_a_terminal_cannot_show_do_no_harm(tmp_path):
    process = launch(
        "data",
        "--config=folder",
        f"--config.data.path={write_files(tmp_path, CLEAN)}",
        env={"PYTHONIOENCODING": "ascii"},
    )
    assert "caf? au lait" in process.communicate()[0]
    assert process.returncode == 0


@pytest.mark.slow
def test_a_domain_of_pacs_runs(assets):
    config = c2.get_config("folder", "powder")
    config.update({"data": {"path": assets / "data/pacs/sketch"}, "backbone": {"name": "random:tiny"}})
    report = c2.run(config).report
    assert len(report["class_names"]) == 7
    assert sum(sum(task["train_counts"][0]) for task in report["tasks"]) == 77
