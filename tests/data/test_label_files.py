"""Seeded property tests of the readers of tables and lists."""

import csv

import numpy as np
import pytest

import c2prompt_jax as c2
from tests.layouts import (
    FLAT,
    PIXELS,
    PNG,
    ROWS,
    read,
)
from tests.pictures import prepared, write_files

WORDS = ["tabby cat", "a,b", 'say "hi"', "é", "x;y", "7", "two\tparts", "n|m"]


def random_dataset(random, words, folder):
    """Paths and labels, and the label of each image by its pixels."""
    classes = random.choice(words, 3, replace=False).tolist()
    rows = [(f"{random.choice(['a', 'b c', 'ü'])}/{row} v1.2.png", classes[row % 3]) for row in random.permutation(36)]
    write_files(folder, {path: PNG[int(path.split("/")[1].split()[0])] for path, _ in rows})
    expected = c2.Arrays(PIXELS, [classes[row % 3] for row in range(36)])
    return rows, prepared(arrays=expected)[0]


def assert_same(found, expected):
    assert (found.fingerprint, found.catalogue.class_names) == (expected.fingerprint, expected.catalogue.class_names)


@pytest.mark.parametrize("seed", range(25))
def test_any_table_that_csv_writes_is_read_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    rows, expected = random_dataset(random, WORDS, tmp_path)
    header = [random.choice(["path", "File Name", "image_id"]), random.choice(["label", "Class", "target"]), "notes"]
    order, bare = random.permutation(3), random.random() < 0.5
    cells = [
        [path.removesuffix(".png") if bare else path, label, random.choice([*WORDS, "two\nlines", ""])]
        for path, label in rows
    ]
    records = [[record[column] for column in order] for record in (header, *cells)]
    records.insert(random.integers(37), [])
    with (tmp_path / "t.csv").open("w", newline="", encoding=random.choice(["utf-8", "utf-8-sig"])) as file:
        options = {
            "delimiter": random.choice(list(",;\t|")),
            "quoting": int(random.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])),
        }
        csv.writer(file, lineterminator=random.choice(["\n", "\r\n"]), **options).writerows(records)
    assert_same(prepared(tmp_path / "t.csv")[0], expected)


@pytest.mark.parametrize("seed", range(25))
def test_any_list_is_read_back(tmp_path, seed):
    random = np.random.default_rng(seed)
    bare = random.random() < 0.4
    rows, expected = random_dataset(random, ["cat", "7", "é", "x_y"] + ([] if bare else ["tabby cat"]), tmp_path)
    gap, ending = random.choice([" ", "\t", ",", "  ", "; "]), random.choice(["\n", "\r\n", " \n\n"])
    text = "".join(f"{path.removesuffix('.png') if bare else path}{gap}{label}{ending}" for path, label in rows)
    (tmp_path / "t.txt").write_bytes(text.replace("/", random.choice(["/", "\\"])).encode())
    assert_same(prepared(tmp_path / "t.txt")[0], expected)


@pytest.mark.parametrize("seed", range(25))
def test_stray_quotes_never_lose_a_row(tmp_path, seed):
    random = np.random.default_rng(seed)
    suffix = random.choice([".png", ""])
    rows = [[f"img/{row}{suffix}", name, "fine"] for row, name, _ in ROWS]
    first, second = np.sort(random.choice(35, 2, replace=False))
    column = random.integers(3)
    rows[first][column] = '"' + rows[first][column]
    rows[second][column] += random.choice(["", '"'])
    table = "path,label,notes\n" + "".join(",".join(row) + "\n" for row in rows)
    with pytest.raises(c2.C2PromptError, match=f"Line {first + 2} of a.csv opens a quote"):
        read(tmp_path, FLAT | {"a.csv": table.encode()}, "a.csv")
