"""What a message can say, what a site keeps, and how it reads its folder. None of this needs Flower."""

import json
import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.tree_util import Partial
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax.backends.sites import replies
from c2prompt_jax.backends.sites.encoding import decode, encode
from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.backends.sites.parts import Part
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.own import at_site
from c2prompt_jax.equations.distributions import Moments, combine
from c2prompt_jax.methods import ByClass, Rows, Symmetric
from c2prompt_jax.methods.requests import Send
from c2prompt_jax.store.site_folder import SiteFolder
from tests.colours import colour_config, colours
from tests.toys import assert_identical, simulate

SAMPLE = Path(__file__).parents[1] / "samples/site-format-1"


@pytest.fixture(scope="module")
def engine():
    return simulate(colour_config("linear"), data=colours())


@pytest.fixture(scope="module")
def names(engine):
    return Names(engine.server.method, engine.server.rule, engine.timeline)


def test_a_value_survives_json_and_an_array_is_sent_once(names, engine):
    table = np.arange(6.0).reshape(2, 3)
    value = {"a": [Moments(table, table, np.int64(3)), None], 4: (1.5, "x", True), "key": jax.random.key(5)}
    functions = Partial(partial(combine, 1), 2), optax.lion, jnp.maximum, engine.federation.backbone
    text, arrays = encode((value, functions), names)
    found, (nested, *named) = decode(Payload(json.loads(json.dumps(text)), arrays), names)
    assert [(each.dtype, each.size) for each in arrays] == [(np.float32, 6), (np.int32, 1), (np.uint32, 2)]
    assert found.pop("key") == value.pop("key") and found[4] == value[4]
    assert_identical(found["a"], value["a"])
    assert all(mine is theirs for mine, theirs in zip(named, functions[1:], strict=True))
    assert (nested.func.func, nested.func.args, nested.args) == (combine, (1,), (2,))


@pytest.mark.parametrize(
    "name",
    [
        "os:system",
        "builtins:eval",
        "jax.numpy.load",
        "c2prompt_jax.base.storage:os.system",
        "c2prompt_jax.base.storage:atomically",
        "c2prompt_jax.methods.registry:import_module",
        "c2prompt_jax.methods.registry:find.__globals__",
        "c2prompt_jax.__main__:main",
    ],
)
def test_a_message_cannot_name_anything_else(name, names):
    with pytest.raises(c2.C2PromptError, match="does not have"):
        decode(Payload({"value": ["name", name]}, []), names)


def test_a_site_is_sent_only_its_own_row_and_the_rows_that_it_needs(names, engine):
    table, own = np.arange(10.0).reshape(5, 2), 100 + np.arange(12.0).reshape(3, 4)
    needed = np.array([[1, 1, 0, 0, 0], [0, 0, 1, 0, 1], [0, 0, 0, 1, 0]], bool)
    asked = {"purpose": "x", "now": engine.timeline.round(0), "who": np.ones(3, bool), "unlabelled": np.zeros(3, bool)}
    arrays = encode(Part(1, names).of(Send(**asked, own=own, shared=Rows(table, needed))), names).arrays
    assert [each.tolist() for each in arrays if each.dtype != bool] == [[[104, 105, 106, 107]], [[4, 5], [8, 9]]]


def test_a_reply_has_a_triangle_and_the_rows_of_its_classes():
    half, classes = np.random.default_rng(0).normal(size=(2, 5, 5)).astype(np.float32), np.array([4, 1, 0])
    by_class = np.arange(14, dtype=np.float32).reshape(7, 2) * np.isin(range(7), classes)[:, None]
    values = {"gram": Symmetric(half + half.mT), "sums": ByClass(by_class)}
    arrays = replies.pack(values, classes)
    assert [each.shape for each in arrays] == [(2, 15), (3, 2)]
    assert_identical(replies.unpack(arrays, values, classes), values)


def test_a_sites_folder_of_format_1_opens(tmp_path):
    folder = SiteFolder(shutil.copytree(SAMPLE, tmp_path / "site"), 1)
    assert folder.read_memory([1, 2]).arrays["tokens"].tolist() == [[0.5, 1.5, 2.5]]
    assert folder.filed(3, "a" * 64, None).arrays[0].tolist() == [7, 8]
    file = tmp_path / "site/00000001/memory/00000002.safetensors"
    file.write_bytes(file.read_bytes()[:-1] + b"\0")
    with pytest.raises(c2.C2PromptError, match="missing or damaged"):
        folder.read_memory([1, 2])


def read_site(folder, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4)).save(folder / file, "png")
    return [each.catalogue for each in at_site.read(str(folder), DataSettings(exclude=("Elsewhere",)), folder)]


def test_phases_are_found_however_they_are_typed(tmp_path):
    files = "Phase 10/cat/1.png", "phase_2/cat/1.png", "phase_2/dog/1.png", "old/dog/1.png", "__MACOSX/a/._1.png"
    early, late = read_site(tmp_path, *files)
    assert (early.phases.tolist(), early.class_names) == ([2, 2], ("cat", "dog"))
    assert (late.phases.tolist(), late.class_names) == ([10], ("cat",))
    with pytest.raises(c2.C2PromptError, match="several folders for one phase"):
        read_site(tmp_path, "phase-02/cat/1.png")


@pytest.mark.parametrize(
    ("files", "splits"),
    [
        (["1.png", "2.png"], [Split.UNLABELLED] * 2),
        (["Images/1.png", "Images/2.png"], [Split.UNLABELLED] * 2),
        (["test/cat/1.png", "test/dog/1.png"], [Split.TEST] * 2),
        (["Test/cat/1.png", "Train/2.png"], [Split.TEST, Split.UNLABELLED]),
        (["test/cat/1.png", "train/cat/1.png"], [Split.TEST, Split.TRAIN]),
    ],
)
def test_a_site_may_have_one_class_no_labels_or_only_test_images(files, splits, tmp_path):
    assert read_site(tmp_path, *files)[0].splits.tolist() == splits
