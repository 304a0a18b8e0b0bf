"""The paper's three datasets, from a download or from what people already have."""

import json
import os
import pickle
import shutil

import numpy as np
import pytest
import yaml

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.config import resolve
from c2prompt_jax.data.benchmarks import imagenet_r
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.sources import open_dataset
from c2prompt_jax.scenarios import overlapping
from tests.pictures import archived, encoded, mirror, picture, prepared, write_files
from tests.toys import ROOT

pytestmark = pytest.mark.slow

SHRUNK = {
    "backbone__name": "random:tiny",
    "backbone__image_size": 16,
    "scenario__clients": 2,
    "scenario__phases": 2,
    "scenario__rounds_per_phase": 1,
    "scenario__classes_per_task": 3,
    "scenario__max_train_per_class": 1,
    "scenario__max_test_per_class": 1,
    "train__epochs": 1,
    "method__blocks": 6,
}


def run_shrunk(name, settings, workdir, *more):
    flags = [f"--config.{field.replace('__', '.')}={value}" for field, value in (SHRUNK | settings).items()]
    status = cli.main([f"--config={ROOT}/configs/{name}.py:powder", *flags, f"--workdir={workdir}", *more])
    return status or json.loads((workdir / "results.json").read_text())


def cifar_planes(count):
    """Labels, and red, green and blue planes that differ."""
    labels = np.arange(count) % 100
    grey = np.stack(
        [np.pad(picture(label, label // 10 * 6 + row // 100), ((2, 2), (5, 5))) for row, label in enumerate(labels)]
    )
    return labels, np.stack([grey, grey // 2, 255 - grey], axis=1).reshape(count, -1)


def cifar_binary():
    files = {"fine_label_names.txt": "".join(f"class_{label}\n" for label in range(100)).encode() + b"\n"}
    for name, count in ("train", 500), ("test", 100):
        labels, planes = cifar_planes(count)
        files[f"{name}.bin"] = np.column_stack([labels // 5, labels, planes]).astype(np.uint8).tobytes()
    return {f"cifar-100-binary/{name}": content for name, content in files.items()}


def test_cifar_from_download_to_results(tmp_path, capsys):
    archive = archived(cifar_binary(), "tar.gz")
    with mirror({"cifar-100-binary.tar.gz": archive}, tmp_path) as server:
        report = run_shrunk("cifar100", server.settings, tmp_path / "run")
        assert "Downloading about 168.5 MB" in capsys.readouterr().out
        moved = {"data__path": write_files(tmp_path / "mine", cifar_binary())}
        assert run_shrunk("cifar100", server.settings | moved, tmp_path / "run") == report
        assert run_shrunk("cifar100", server.settings, tmp_path / "run") == report
    assert server.requests == ["cifar-100-binary.tar.gz"]
    assert len(report["accuracy"][1]) == 3


@pytest.mark.parametrize(
    ("fault", "message"), [("cut", "Could not download"), ("stall", "timed out"), ("other", "checksum")]
)
def test_a_broken_download_is_never_used(tmp_path, fault, message):
    with mirror({"cifar-100-binary.tar.gz": archived(cifar_binary(), "tar.gz")}, tmp_path) as server:
        server.faults = [] if fault == "other" else [fault] * 100
        official = {"runtime__checksums": None} if fault == "other" else {}
        with pytest.raises(c2.C2PromptError, match=message):
            prepared(name="cifar100", runtime__download_timeout=0.3, **server.settings | official)
        assert not list((tmp_path / "cache").rglob("cifar*"))
        server.faults = []
        assert len(prepared(name="cifar100", **server.settings)[0].catalogue.labels) == 600


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifars_python_edition_is_the_same_data(tmp_path, protocol):
    entries = {
        name: dict(zip(("fine_labels", "data"), cifar_planes(count), strict=True))
        for name, count in (("train", 500), ("test", 100))
    }
    entries = {name: entry | {"fine_labels": entry["fine_labels"].tolist()} for name, entry in entries.items()}
    entries["meta"] = {"fine_label_names": [f"class_{label}" for label in range(100)]}
    write_files(
        tmp_path / "python/cifar-100-python", {name: pickle.dumps(entry, protocol) for name, entry in entries.items()}
    )
    python, binary = (
        prepared(path, "cifar100")[0]
        for path in (tmp_path / "python", write_files(tmp_path / "binary", cifar_binary()))
    )
    assert python.fingerprint == binary.fingerprint
    red, green, _ = np.moveaxis(open_dataset(*settings_of("cifar100", tmp_path / "python")).images[7], -1, 0)
    assert (red[2:30, 5:27] == picture(7, 0)).all()
    assert (green == red // 2).all()


def test_cifar_as_image_files_is_the_same_data(tmp_path):
    files = {}
    for split, count in ("train", 500), ("test", 100):
        for row, (label, planes) in enumerate(zip(*cifar_planes(count), strict=True)):
            files[f"{split}/class_{label}/{row:03}.png"] = encoded(planes.reshape(3, 32, 32).transpose(1, 2, 0))
    as_files, binary = (
        prepared(write_files(tmp_path / name, content), "cifar100")[0]
        for name, content in (("files", files), ("binary", cifar_binary()))
    )
    assert as_files.fingerprint == binary.fingerprint
    shutil.rmtree(tmp_path / "files/test")
    with pytest.raises(c2.C2PromptError, match="needs train/ and test/ with 100"):
        prepared(tmp_path / "files", "cifar100")


def settings_of(name, path):
    settings = resolve({"data": {"name": name, "path": path}})
    return settings.data, settings.runtime


def test_a_pickle_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    write_files(tmp_path, dict.fromkeys(("train", "test", "meta"), pickle.dumps(Trap())))
    with pytest.raises(c2.C2PromptError, match="asks to run"):
        prepared(tmp_path, "cifar100")
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def imagenet_r_files(assets):
    """The real lists, and a picture under each of their names."""
    lists = {remote.name: (assets / "data/imagenet-r-lists" / remote.name).read_bytes() for remote in imagenet_r.LISTS}
    photos = [file.read_bytes() for file in sorted((assets / "data/pacs/photo").rglob("*.jpg"))[:2]]
    small = [encoded(picture(index, index // 10), "JPEG") for index in range(200)] + photos
    names = [name for content in lists.values() for name in yaml.load(content, yaml.CSafeLoader)["data"]]
    images = {name.removeprefix("data/"): small[index % len(small)] for index, name in enumerate(names)}
    return lists, images | {"imagenet-r/README.txt": b"Classes:\nn02165456 ladybug\n"}


def test_imagenet_r_from_download_to_results(imagenet_r_files, tmp_path):
    lists, images = imagenet_r_files
    with mirror(lists | {"imagenet-r.tar": archived(images, "tar")}, tmp_path) as server:
        report = run_shrunk("imagenet_r", server.settings, tmp_path / "run", "--config.scenario.draw=powder")
    assert report["class_names"][0] == "ladybug"
    assert report["tasks"][0]["class_names"] == ["n07695742", "n02483362", "n02797295"]
    assert 0 < sum(file.stat().st_size for file in (tmp_path / "cache/images-v2").rglob("*")) < 100_000


@pytest.mark.parametrize("draw", ["powder", "c2prompt"])
def test_the_released_draws_have_the_protocols_counts(imagenet_r_files, tmp_path, draw):
    lists, images = imagenet_r_files
    write_files(tmp_path, lists | dict([next(iter(images.items()))]))
    dataset = open_dataset(*settings_of("imagenet_r", tmp_path))
    plan = overlapping.plan(overlapping.Settings(draw=draw), dataset.catalogue, 0)
    released = json.loads((ROOT / "c2prompt_jax/scenarios/imagenet_r_tasks.json").read_text())[draw]["tasks"]
    train, test = (
        [name.removeprefix("data/imagenet-r/") for name in yaml.load(text, yaml.CSafeLoader)["data"]]
        for text in lists.values()
    )
    assert len(plan.tasks) == 13
    for task, expected in zip(plan.tasks, released, strict=True):
        by_class, k = (
            [[name for name in train if name.startswith(key)] for key in expected["classes"]],
            expected["first_phase"],
        )
        names = [name for listed in by_class for name in listed[k * len(listed) // 5 : (k + 1) * len(listed) // 5]]
        assert [dataset.images.names[row] for row in task.train[expected["client"]]] == names
        assert len(task.test) == sum(name[:9] in expected["classes"] for name in test)


def test_imagenet_r_as_people_have_it(imagenet_r_files, tmp_path):
    lists, images = imagenet_r_files
    some = dict(list(images.items())[:50])
    write_files(tmp_path / "parent", lists | some)
    write_files(tmp_path / "packed", lists | {"imagenet-r.tar": archived(some, "tar")})
    for path in ("parent", "parent/imagenet-r", "packed", "packed/imagenet-r.tar"):
        dataset = open_dataset(*settings_of("imagenet_r", tmp_path / path))
        assert dataset.images.read(49) == list(some.values())[49]
        assert np.bincount(dataset.catalogue.splits).tolist() == [24_000, 6_000]
    with pytest.raises(c2.C2PromptError, match="only half unpacked"):
        prepared(tmp_path / "parent", "imagenet_r")

    cut = {
        name.replace("imagenet-r/", "train/" if row % 3 else "test/"): images[name]
        for row, name in enumerate(list(images)[:3000])
    }
    data, notes = prepared(
        write_files(tmp_path / "cut", lists | cut), "imagenet_r", **SHRUNK | {"scenario__classes_per_task": 20}
    )
    assert "not the listed split" in notes
    assert (len(data.catalogue.rows(Split.TEST)), data.catalogue.class_keys[0]) == (1000, "n02165456")


def test_domainnet_from_download_to_results(assets, tmp_path):
    lists = {file.name: file.read_bytes() for file in (assets / "data/domainnet-lists").iterdir()}
    rows = [line.split() for content in lists.values() for line in content.decode().splitlines()]
    small = [encoded(picture(index, 0)[::2, ::2], "JPEG") for index in range(10)]
    archive = archived({name: small[int(label) % 10] for name, label in rows}, "zip")
    with mirror(lists | {"painting.zip": archive}, tmp_path) as server:
        with pytest.raises(c2.C2PromptError, match=r"18\.4 GB.*--yes"):
            prepared(name="domainnet", **server.settings)
        assert not server.requests
        settings = server.settings | {"data__domains": "painting", "scenario__share": 0.2}
        report = run_shrunk("domainnet", settings, tmp_path / "run", "--yes")
    assert all(report["class_names"][int(label)] == name.split("/")[1] for name, label in rows)
    assert report["class_names"] != sorted(report["class_names"])

    write_files(tmp_path / "hashed", lists | {"painting.zip": archived({"painting/0a1b2c.jpg": small[0]}, "zip")})
    with pytest.raises(c2.C2PromptError, match=r"groundtruth/painting\.zip"):
        prepared(tmp_path / "hashed", "domainnet")
