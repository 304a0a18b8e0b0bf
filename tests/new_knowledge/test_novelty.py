"""Scores for images of no known class, their metrics, and the threshold that a model carries."""

import json

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.data.catalogue import Split
from tests.colours import colour_config, colours
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, assert_identical, play


@pytest.mark.parametrize("seed", range(5))
def test_the_metrics_are_scikit_learns_with_ties_too(seed):
    metrics, random = pytest.importorskip("sklearn.metrics"), np.random.default_rng(seed)
    known, unknown = (random.normal(shift, 1, size).round(seed) for shift, size in ((0, 57), (1, 20 + 10 * seed)))
    truth, both = np.arange(len(known) + len(unknown)) >= len(known), np.concatenate([known, unknown])
    false, true, _ = metrics.roc_curve(truth, both, drop_intermediate=False)
    assert c2.metrics.auroc(known, unknown) == pytest.approx(100 * metrics.roc_auc_score(truth, both))
    assert c2.metrics.fpr95(known, unknown) == pytest.approx(100 * false[np.argmax(true >= 0.95)])


def images_and_labels(engine, split):
    data = engine.experiment.data
    rows = data.catalogue.rows(split)
    return data.store.load(rows, data.centre, (8, 8)), data.catalogue.labels[rows]


def test_the_mahalanobis_score_is_the_distance_under_the_pooled_covariance():
    engine = engine_of("linear", evaluation__novelty="mahalanobis")
    held = [images_of(engine, client, phase) for phase in range(2) for client in range(3)]
    pixels, queries, labels = map(np.concatenate, zip(*held, strict=True))
    means = np.array([queries[labels == label].mean(0) for label in range(6)])
    covariance, shrinkage = np.cov((queries - means[labels]).T, ddof=6), 32 / (32 + len(labels))
    covariance = (1 - shrinkage) * covariance + shrinkage * np.trace(covariance) / 32 * np.eye(32)
    expected = cdist(queries, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(1) ** 2
    assert_agree(engine.model(play(engine, 4)).novelty((255 * pixels).round().astype(np.uint8)), expected, 1e-2)


@pytest.mark.parametrize("score", ["energy", "mahalanobis"])
def test_the_classes_yet_to_come_are_the_unknown_ones(score):
    engine = engine_of("linear", evaluation__novelty=score, data__validation_share=0.3, evaluation__known_share=0.8)
    state, (images, labels) = play(engine, 2), images_and_labels(engine, Split.TEST)
    model, found = engine.model(state), engine.evaluate(state)
    novelty = model.novelty(images)
    if score == "energy":
        assert_agree(novelty, -logsumexp(model.logits(images), 1))
    sides = novelty[labels < 3], novelty[labels >= 3]
    assert found["test"]["novelty"] == pytest.approx(
        {"auroc": c2.metrics.auroc(*sides), "fpr95": c2.metrics.fpr95(*sides)}
    )
    assert np.median(sides[1]) > np.median(sides[0])

    images, labels = images_and_labels(engine, Split.VALIDATION)
    novelty = np.sort(model.novelty(images[labels < 3]))
    assert model.unknown_threshold == pytest.approx(novelty[int(np.ceil(0.8 * len(novelty))) - 1], rel=1e-4)
    assert found["validation"]["unknown_thresholds"] == {"server": model.unknown_threshold}
    assert engine.evaluate(play(engine, 4))["test"]["novelty"] == {"auroc": None, "fpr95": None}


def test_predict_answers_unknown_from_a_run_and_from_its_export(tmp_path, capsys):
    fields = {"data__validation_share": 0.3, "evaluation__novelty": "mahalanobis", "scenario__classes_per_task": 2}
    c2.run(colour_config("ncm", **fields, evaluation__known_share=1.0), tmp_path / "run", data=colours())
    c2.export(tmp_path / "run", tmp_path / "model")
    for label in (0, 5):
        Image.fromarray(colours([label]).images[0]).save(tmp_path / f"{label}.png")

    def predict(model, form):
        capsys.readouterr()
        files = [str(tmp_path / f"{label}.png") for label in (0, 5)]
        assert cli.main(["predict", str(tmp_path / model), *files, "--unknown", "--top=1", f"--format={form}"]) == 0
        return capsys.readouterr().out

    known, unknown = json.loads(predict("model", "json"))
    assert known["classes"][0]["name"] == "0" and unknown["classes"] == [{"name": "unknown", "probability": None}]
    assert predict("run", "text").endswith("5.png: unknown\n") and predict("run", "csv").endswith(",1,unknown,\n")
    assert_identical(*(c2.load(tmp_path / name).novelty(colours().images[::40]) for name in ("run", "model")))
    assert "AUROC" in c2.report(tmp_path / "run").tables(only="further")


def test_any_finished_run_with_validation_images_has_a_threshold_and_another_says_why_not(tmp_path):
    for share in (0.0, 0.3):
        c2.run(colour_config("ncm", data__validation_share=share), tmp_path / str(share), data=colours())
    assert c2.load(tmp_path / "0.3").is_unknown(colours().images).mean() < 0.25
    with pytest.raises(c2.C2PromptError, match=r"data\.validation_share"):
        c2.load(tmp_path / "0.0").is_unknown([])


def test_a_personal_model_has_a_threshold_of_its_own(tmp_path):
    c2.run(colour_config("ditto", method__tunes="head", data__validation_share=0.3), tmp_path, data=colours())
    thresholds = [c2.load(tmp_path, client=client).unknown_threshold for client in (None, 0, 2)]
    assert None not in thresholds and len(set(thresholds)) == 3
