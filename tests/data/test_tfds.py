"""Against data that the real TensorFlow Datasets wrote."""

import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.data.benchmarks import tfds
from c2prompt_jax.data.decoding import decode, to_rgb
from c2prompt_jax.data.sources import open_dataset
from tests.data.test_benchmarks import settings_of
from tests.pictures import picture, prepared
from tests.toys import ROOT


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not find_spec("tensorflow"):
        pytest.skip("writing TFDS data needs the tfds-prepare extra")
    root = tmp_path_factory.mktemp("tfds")
    subprocess.run([sys.executable, "-m", "tests.write_tfds", root], check=True, cwd=ROOT)
    return root


@pytest.mark.parametrize("file_format", ["array_record", "parquet", "tfrecord"])
def test_every_file_format_gives_the_true_pixels(written, file_format):
    dataset = open_dataset(*settings_of("tfds:garments", written / file_format))
    row = dataset.images.names.index("train_07")
    assert (dataset.catalogue.class_names, dataset.catalogue.labels[row]) == (("a", "b", "c"), 1)
    assert (np.asarray(to_rgb(decode(dataset.images.read(row)))) == picture(1, 2)[..., None]).all()
    assert np.bincount(dataset.catalogue.splits).tolist() == [24, 24]


def test_reading_needs_no_tensorflow(written):
    program = f"""
from importlib.machinery import PathFinder
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, *rest: None if name == "tensorflow" else find(name, *rest)
from tests.pictures import prepared
kinds = "array_record", "parquet", "tfrecord"
assert len({{prepared({str(written)!r} + "/" + kind, "tfds:garments")[0].fingerprint for kind in kinds}}) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


@pytest.mark.parametrize("name", ["cifar100", "imagenet_r", "imagenet_r:0.2.0"])
def test_a_benchmark_is_the_same_through_tfds(written, name):
    assert (
        prepared(written / "benchmarks", f"tfds:{name}")[0].fingerprint
        == prepared(written / "source", name.partition(":")[0])[0].fingerprint
    )


def test_domainnet_through_tfds(written):
    config = c2.get_config("domainnet")
    settings = c2.config.resolve(
        {"data": {**config.data, "name": "tfds:domainnet", "path": written / "benchmarks", "domains": ["sketch"]}}
    )
    catalogue = open_dataset(settings.data, settings.runtime).catalogue
    assert (len(catalogue.class_names), catalogue.class_names[1]) == (345, "airplane")
    assert (np.bincount(catalogue.labels).tolist(), set(catalogue.domains)) == ([9, 9], {"sketch"})


def test_unprepared_data_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(tfds, "find_spec", lambda name: None)
    with pytest.raises(c2.C2PromptError, match=r"pip install '\.\[tfds-prepare\]'"):
        prepared(tmp_path, "tfds:mnist")
