"""Decoded images and frozen features in the cache: they are right, checked, and made once."""

import os
import shutil
from collections import Counter
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.backends.vmap import features
from c2prompt_jax.base import packs
from c2prompt_jax.base.packs import Packs
from c2prompt_jax.data import sources, store
from c2prompt_jax.data.dataset import Encoded
from c2prompt_jax.data.decoding import Centre
from c2prompt_jax.runner import experiment
from tests.colours import colour_config, colours, scores
from tests.pictures import encoded, picture, prepared, write_files
from tests.toys import assert_agree, clients_of, simulate

FILES = {f"{label}/{index}.png": encoded(picture(label, index)) for label in range(4) for index in range(15)}


def random_records(seed, count=40):
    random = np.random.default_rng(seed)
    return {random.bytes(31) + b"\0": random.bytes(random.integers(1, 300)) for _ in range(count)}


def stored(folder, records):
    written = Packs(folder)
    for key, content in records.items():
        written.add(key, content)
    written.flush()
    return written


@pytest.mark.parametrize("seed", range(30))
def test_damage_anywhere_in_a_pack_never_gives_a_wrong_record(tmp_path, seed, monkeypatch):
    monkeypatch.setattr(packs, "_PACK_BYTES", 2000)
    records, random = random_records(seed), np.random.default_rng(seed)
    stored(tmp_path, records)
    assert Packs(tmp_path).read(records) == records
    file = random.choice(sorted(tmp_path.iterdir()))
    content = bytearray(file.read_bytes())
    content[random.integers(len(content))] ^= 1 << random.integers(8)
    file.write_bytes(content)
    found = Packs(tmp_path).read(records)
    assert found.items() <= records.items()
    assert len(found) > len(records) / 3
    assert stored(tmp_path, records).read(records) == Packs(tmp_path).read(records) == records


def test_reading_a_record_reads_no_index(tmp_path, monkeypatch):
    records = random_records(0)
    stored(tmp_path, records)
    opened = Packs(tmp_path)
    monkeypatch.delattr(np.lib.format, "read_array")
    assert all(opened.read([key]) == {key: content} for key, content in records.items())


def test_only_abandoned_partial_files_are_removed(tmp_path):
    write_files(tmp_path, {".a.pack.1.partial": b"old", ".b.pack.2.partial": b"being written"})
    os.utime(tmp_path / ".a.pack.1.partial", (1, 1))
    Packs(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == [".b.pack.2.partial"]


def zero_second_half(file):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2].ljust(len(content), b"\0"))


def folder_config(tmp_path, method="ridge", **changes):
    fields = {"data__path": write_files(tmp_path / "images", FILES), "runtime__cache_dir": tmp_path / "cache"}
    return colour_config(method, **fields | changes)


@pytest.mark.parametrize("damaged", ["images", "features"])
def test_a_half_zeroed_pack_is_made_again_and_changes_no_result(tmp_path, damaged):
    config = folder_config(tmp_path, backbone__image_size=16, runtime__feature_cache=damaged == "features")
    expected = c2.run(config)
    (pack,) = (tmp_path / "cache").glob(f"{damaged}-*/*/*.pack")
    zero_second_half(pack)
    repaired = c2.run(config)
    assert any("was damaged" in note for note in repaired.report["notes"])
    assert scores(repaired) == scores(expected)
    assert c2.run(config).report["notes"] == expected.report["notes"]


def test_a_cache_that_is_deleted_under_a_run_is_filled_again_from_unchanged_files(tmp_path):
    data = prepared(write_files(tmp_path / "images", FILES), runtime__cache_dir=tmp_path / "cache")[0]
    rows, shape = np.arange(len(FILES)), (data.centre.size,) * 2
    expected = data.store.load(rows, data.centre, shape)
    shutil.rmtree(tmp_path / "cache")
    assert (data.store.load(rows, data.centre, shape) == expected).all()
    shutil.rmtree(tmp_path / "cache")
    write_files(tmp_path / "images", {"2/3.png": encoded(picture(7, 7))})
    with pytest.raises(c2.C2PromptError, match=r"2/3\.png: it has changed"):
        data.store.load(rows, data.centre, shape)


def test_a_small_image_is_cached_at_its_own_size_and_enlarged_as_pillow_does(tmp_path):
    fields = {"backbone__image_size": 96, "data__resize": "stretch", "data__centre_share": 1.0}
    data = prepared(write_files(tmp_path / "images", FILES), data__interpolation="bicubic", **fields)[0]
    assert data.store.cached_bytes == len(FILES) * 28 * 22 * 3
    expected = Image.fromarray(picture(0, 0)).convert("RGB").resize((96, 96), Image.Resampling.BICUBIC)
    assert (data.store.load(np.array([0]), data.centre, (96, 96))[0] == np.asarray(expected)).all()


@pytest.fixture
def computed(monkeypatch):
    """Counts the images that go through the backbone for their frozen features."""
    counts, queries = [], features._queries

    def counted(backbone, images):
        counts.append(int(np.asarray(images).any((1, 2, 3)).sum()))
        return queries(backbone, images)

    monkeypatch.setattr(features, "_queries", counted)
    return counts


def test_features_are_the_backbones_plain_and_mirrored(tmp_path):
    for _ in ("computed", "read"):
        engine = simulate(folder_config(tmp_path))
        rows, data, backbone = np.array([7, -1, 3, 7, 41]), engine.experiment.data, engine.experiment.weights.backbone
        pixels = data.store.load(rows, data.centre, (8, 8)) / np.float32(255)
        expected = np.stack([backbone.finish(backbone.embed(view), 0) for view in (pixels, pixels[:, :, ::-1])], 1)
        assert_agree(engine.features.get(rows, views=2), expected * (rows >= 0)[:, None, None])


@pytest.mark.parametrize(("method", "augment"), [("ridge", "none"), ("linear", "flip"), ("powder", "flip")])
@pytest.mark.slow
def test_results_are_the_same_without_the_cache_with_an_empty_one_and_with_a_full_one(
    tmp_path, computed, method, augment
):
    def run(**changes):
        config = colour_config(method, train__augment=augment, runtime__cache_dir=tmp_path, **changes)
        return scores(c2.run(config, data=colours()))

    without = run(runtime__feature_cache=False)
    assert not (tmp_path / features.FOLDER).exists()
    assert run() == without
    computed.clear()
    assert run() == without
    assert not computed


def test_another_seed_beta_or_method_starts_from_the_features_and_loads_no_pixels(tmp_path, computed, monkeypatch):
    c2.run(folder_config(tmp_path))
    assert sum(computed) == len(FILES)
    monkeypatch.setattr(PreparedData, "sample", np.full((1, 8, 8, 3), 99))  # Every run glances at a few images.
    monkeypatch.delattr(store.ImageStore, "load")
    for method, changes in (
        ("ridge", {"seed": 1}),
        ("ncm", {"scenario__beta": 0.3}),
        ("linear", {"scenario__clients": 2}),
    ):
        c2.run(folder_config(tmp_path, method, **changes))
    assert sum(computed) == len(FILES)


@pytest.mark.parametrize(
    "change",
    [
        {"backbone__image_size": 12},
        {"backbone__pixel_mean": (0, 0, 0)},
        {"backbone__pixel_std": (1, 1, 1)},
        {"backbone__epsilon": 0.1},
        {"data__interpolation": "bicubic"},
        {"data__resize": "stretch"},
        {"data__centre_share": 0.7},
        {"runtime__precision": "bfloat16"},
    ],
)
def test_whatever_changes_a_feature_changes_its_key(tmp_path, change):
    rows = np.arange(5)
    first = simulate(folder_config(tmp_path)).features.get(rows)
    found = simulate(folder_config(tmp_path, **change)).features.get(rows)
    assert (found != first).any()
    assert (found == simulate(folder_config(tmp_path, runtime__feature_cache=False, **change)).features.get(rows)).all()


def test_filling_survives_a_kill(tmp_path, computed, monkeypatch):
    monkeypatch.setattr("c2prompt_jax.backends.vmap.planner._MOST_TEST_IMAGES", 7)
    monkeypatch.setattr(packs, "_PACK_SECONDS", 0)
    counted, cache = features._queries, tmp_path / "cache"

    def killed(*arguments):
        if len(computed) == 4:
            shutil.copytree(cache, tmp_path / "as a kill leaves it")
            raise KeyboardInterrupt
        return counted(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(features, "_queries", killed)
        simulate(folder_config(tmp_path)).fill_features()
    assert simulate(folder_config(tmp_path, runtime__cache_dir=tmp_path / "as a kill leaves it")).fill_features() == 39


def test_a_run_goes_on_when_features_cannot_be_written(tmp_path):
    (tmp_path / features.FOLDER).write_text("Not a folder.")
    found, expected = (
        c2.run(colour_config("ridge", runtime__cache_dir=cache), data=colours())
        for cache in (tmp_path, tmp_path / "ok")
    )
    assert "cannot be kept" in found.report["notes"][-1]
    assert scores(found) == scores(expected)


@dataclass(frozen=True)
class Total:
    read: object

    def __call__(self, backbone, own, batch):
        return (self.read(batch).reshape(len(batch.mask), -1).mean(1) * batch.mask).sum()


@pytest.mark.parametrize(
    "read",
    [
        lambda batch: batch.pixels,
        lambda batch: batch.hidden,
        jax.jit(lambda batch: batch.pixels),
        lambda batch: batch.each(lambda one: one.pixels),
        lambda batch: batch.query * batch.hidden.shape[1],
    ],
)
def test_work_of_a_head_only_method_that_reads_pixels_gets_the_real_ones(read):
    def total(**changes):
        engine = simulate(colour_config("linear", **changes), data=colours())
        clients = clients_of(engine, engine.init())
        clients.sum("queries", Total(lambda batch: batch.query))
        return clients.sum("total", Total(read))

    assert_agree(total(), total(runtime__keep_gb=0))


def test_a_sweep_reads_its_weights_and_data_once_and_every_run_keeps_the_notes(tmp_path, monkeypatch):
    calls = Counter()

    def count(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: calls.update([name]) or real(*arguments))

    count(experiment, "load_weights"), count(sources, "open_dataset"), count(store.ImageStore, "_decode")
    write_files(tmp_path / "images", {"notes.txt": b""})
    cells = c2.sweep(
        lambda method: folder_config(tmp_path, method), tmp_path / "runs", methods=["ncm", "ridge"], seeds=[0, 1]
    )
    assert calls == {"load_weights": 1, "open_dataset": 1, "_decode": len(FILES)}
    assert all("notes.txt" in cell.result.report["notes"][0] for cell in cells)
    assert scores(cells[-1].result) == scores(c2.run(cells[-1].config))


def test_the_data_command_fills_and_lists_the_cache(tmp_path, capsys, computed, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    cache = f"--config.runtime.cache_dir={tmp_path / 'cache'}"
    flags = [
        "--config=folder:linear",
        f"--config.data.path={write_files(tmp_path / 'images', FILES)}",
        *("--config.backbone.name=random:tiny", "--config.backbone.image_size=8"),
        *("--config.scenario.max_train_per_class=1", cache),
    ]
    assert cli.main(["data", cache]) == 0
    assert "is empty" in capsys.readouterr().out
    assert cli.main(["data", *flags, "--features"]) == 0
    assert 0 < sum(computed) < len(FILES)
    assert cli.main(["data", *flags, "--features=all"]) == 0
    assert sum(computed) == len(FILES) + 48
    assert cli.main([*flags, "--config.seed=5", f"--workdir={tmp_path / 'run'}"]) == 0
    assert sum(computed) == len(FILES) + 48

    capsys.readouterr()
    assert cli.main(["data", cache]) == 0
    listing = capsys.readouterr().out
    assert all(part in listing for part in ("108 features of random:tiny", "60 decoded images", "To free space"))
    assert cli.main(["data", "--features"]) == 1


@pytest.mark.parametrize("from_files", [False, True])
@pytest.mark.parametrize("rows", [[[4, -1, 0, 9], [4, 2, 7, -1]], [1], [-1]], ids=["many", "one", "none"])
def test_threads_put_each_resized_image_in_its_place(tmp_path, monkeypatch, from_files, rows):
    monkeypatch.setattr(store, "_WORKERS", 3)
    pixels, rows = np.random.default_rng(0).integers(0, 256, (10, 5, 7, 3), np.uint8), np.array(rows)
    files = Encoded([f"{row}.png" for row in range(10)], lambda row: encoded(Image.fromarray(pixels[row])))
    images, form = store.ImageStore(files if from_files else pixels, tmp_path), Centre(128, 128, True, "bicubic")
    images.prepare({form: np.arange(10)})
    resized = [np.asarray(Image.fromarray(each).resize((128, 128), Image.Resampling.BICUBIC)) for each in pixels]
    expected = np.stack([*resized, np.zeros_like(resized[0])])[rows]
    np.testing.assert_array_equal(images.load(rows, form, (128, 128)), expected)
