"""Exports, `c2prompt predict`, and attention maps."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file
from scipy.special import softmax

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.backbone.attention_maps import AttentionRecorder
from c2prompt_jax.backbone.random import random_architecture, random_backbone
from tests.colours import colour_config, colours
from tests.pictures import encoded, picture, write_files
from tests.toys import ROOT, assert_agree, assert_identical

CLASSES = ("<b>", "=shirt", "R&D", "snake_case")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    files = {
        f"{'train' if index < 20 else 'test'}/{name}/{index}.png": encoded(picture(label, index))
        for label, name in enumerate(CLASSES)
        for index in range(30)
    }
    config = colour_config("ridge", data__path=str(write_files(root / "images", files)), data__centre_share=0.8)
    return root, c2.run(config, root / "run")


def predicted(capsys, *arguments):
    assert cli.main(["predict", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_predictions_of_an_export_reproduce_the_runs_accuracy(trained, capsys, tmp_path):
    root, result = trained
    assert cli.main(["export", str(root / "run"), str(tmp_path / "model")]) == 0
    assert sorted(file.name for file in (tmp_path / "model").iterdir()) == ["model.json", "model.safetensors"]
    assert str(root) not in (tmp_path / "model/model.json").read_text()
    capsys.readouterr()
    listed = json.loads(predicted(capsys, tmp_path / "model", root / "images/test", "--format=json", "--top=9"))
    hits = [entry["classes"][0]["name"] == entry["path"].split("/")[-2] for entry in listed]
    assert 25 < 100 * np.mean(hits) == pytest.approx(result.report["pooled_accuracy"][-1])
    assert np.mean(hits) < 1
    assert sum(each["probability"] for each in listed[0]["classes"]) == pytest.approx(1, abs=1e-5)

    rows = list(
        csv.DictReader(io.StringIO(predicted(capsys, root / "run", listed[0]["path"], "--format=CSV", "--task=0")))
    )
    assert {row["class"] for row in rows} == {"<b>", "'=shirt"}


def test_an_unreadable_image_is_named_and_the_rest_are_classified(trained, capsys, tmp_path):
    write_files(tmp_path, {"a.PNG": encoded(picture(0, 0)), "b.jpg": b"text", "notes.txt": b"", ".DS_Store": b""})
    assert cli.main(["predict", str(trained[0] / "run"), str(tmp_path)]) == 1
    output, error = capsys.readouterr()
    assert (len(output.splitlines()), output.count("%")) == (1, 3)
    assert "1 of 2 images were skipped" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("predict {}/run {}/none.png", "does not exist"),
        ("predict {}/run {}/run", "has no images"),
        ("predict {} {}/images", "Give one of the runs in it: run"),
        ("predict {}/run {}/images --task=2", "0 to 1"),
        ("export {}/run {}/run/ model", "Give one run, but these are 2"),
        ("export {}/nowhere", "does not exist"),
        ("export {}/run {}/images", "already exists"),
    ],
)
def test_a_mistake_gets_one_message(trained, flags, message, capsys):
    assert cli.main(flags.replace("{}", str(trained[0])).split()) == 1
    output, error = capsys.readouterr()
    assert (output, message in error) == ("", True)


def test_an_export_holds_only_what_prediction_needs(trained, tmp_path):
    assert set(load_file(c2.export(trained[0] / "run", tmp_path / "ridge") / "model.safetensors")) == {
        "head-weight",
        "head-bias",
    }
    run = shutil.copytree(ROOT / "tests/samples/workdir-format-1", tmp_path / "run")
    folder, images = c2.export(run, tmp_path / "c2prompt"), colours().images[:3]
    assert {name.partition("-")[0] for name in load_file(folder / "model.safetensors")} == {
        "pool",
        "heads",
        "relations",
    }
    assert_identical(c2.load(folder).logits(images, 1), c2.load(run).logits(images, 1))
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-1] + b"!")
    with pytest.raises(c2.C2PromptError, match="missing or damaged"):
        c2.load(folder)


def test_attention_maps_against_numpy():
    backbone, random = random_backbone(random_architecture("random:tiny", 8)), np.random.default_rng(0)
    hidden, prompt = (
        random.normal(size=(1, 17, 32)).astype(np.float32),
        random.normal(size=(1, 6, 32)).astype(np.float32),
    )

    def projected(tokens, name):
        centred = (tokens - tokens.mean(-1, keepdims=True)) / np.sqrt(tokens.var(-1, keepdims=True) + 1e-6)
        normed = centred * backbone.blocks["attention_norm"]["scale"][7] + backbone.blocks["attention_norm"]["bias"][7]
        return normed @ backbone.blocks[name]["kernel"][7] + backbone.blocks[name]["bias"][7]

    def attention(queries, keys):
        return np.mean([softmax(queries[:, h] @ keys[:, h].T / 4, axis=1) for h in (slice(16), slice(16, 32))], axis=0)

    recorder, joined = AttentionRecorder(backbone), np.vstack([hidden[0], prompt[0]])
    recorder.finish(hidden, 7, prompts={7: prompt})
    recorder.finish(hidden, 7, prefixes={7: prompt})
    assert_agree(
        recorder.maps[0][0], attention(projected(joined, "query"), projected(joined, "key"))[17:, 1:17].mean(0)
    )
    prefixed = np.vstack([prompt[0, :3], projected(hidden[0], "key")])
    assert_agree(recorder.maps[1][0], attention(projected(hidden[0], "query"), prefixed)[1:, :3].sum(1))
