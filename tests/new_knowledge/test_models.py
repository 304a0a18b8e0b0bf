"""Personal models, clients with different backbones, and a change of backbone."""

import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import c2prompt_jax as c2
from c2prompt_jax.equations.drift import PairedSums, fit_drift
from tests.colours import colour_config, colours, scores
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, assert_updates_agree, difference, play, simulate

BACKBONES = {"backbone__by_client": "random:tiny,random:small"}
PUBLIC = {"scenario": "domains", "scenario__unlabelled": "dots", "scenario__groups": 3, "train__epochs": 2}
SGD = {"train__optimizer": "sgd", "train__epochs": 2, "method__encoder_learning_rate": 20.0}


@pytest.mark.slow
def test_without_its_pull_a_personal_model_is_that_of_a_client_alone_and_the_global_one_is_fedavgs():
    """Every client has every class, since a client alone does not store the rows of classes that it lacks."""
    fields = SGD | {"scenario__beta": 100.0}
    engine = engine_of("ditto", **fields, method__proximal_weight=0)
    start, state = engine.init().method["model"], play(engine, 3)
    alone = play(engine_of("fed_lora", **fields, federation__mode="alone"), 3).method
    for client in range(3):
        personal = jax.tree.map(lambda leaf, client=client: leaf[client], state.clients["personal"])
        assert_updates_agree(
            difference(personal["encoder"], start["encoder"]),
            difference(alone[client]["model"]["encoder"], start["encoder"]),
        )
    averaged = play(engine_of("fed_lora", **fields), 3).method["model"]
    assert_updates_agree(difference(state.method["model"], start), difference(averaged, start))


def test_dittos_pull_is_half_the_squared_distance_to_the_received_model():
    engine = engine_of("ditto", method__tunes="head", method__proximal_weight=3.0)
    state = play(engine, 1)
    apart = difference(state.clients["personal"]["head"], state.method["model"]["head"])
    expected = 1.5 * sum(np.square(leaf[:, :3]).reshape(3, -1).sum(1) for leaf in apart.values())
    state, log = engine.round(state)
    assert_agree({entry["client"]: entry["proximal"][0] for entry in log.losses}, dict(enumerate(expected)))
    assert log.summary["bytes_up"] == 3 * 4 * 3 * 33 == log.summary["bytes_down"] - 3 * 4


def test_one_untrained_client_of_fedproto_with_no_projection_is_the_nearest_class_mean():
    fields = {"method__tunes": "head", "method__prototype_width": 32, "train__learning_rate": 1e-12}
    engine, nearest = (
        engine_of("fedproto_heterogeneous", scenario__clients=1, **fields),
        engine_of("ncm", scenario__clients=1),
    )
    state = engine.init()
    state.clients["model_0"]["head"]["projection"] = np.eye(32, dtype=np.float32)[None]
    for _ in range(4):
        state = engine.round(state)[0]
    found, expected = (
        engine.model(state, 0).logits(colours().images),
        nearest.model(play(nearest, 4)).logits(colours().images),
    )
    assert_agree(found - found[:, :1], expected - expected[:, :1])


def test_identical_clients_of_fedmd_have_nothing_to_distil():
    engine = engine_of("fedmd", **PUBLIC, method__tunes="head", train__optimizer="sgd")
    state = play(engine, 1)
    same = jax.tree.map(lambda leaf: np.broadcast_to(leaf[:1], leaf.shape), state.clients)
    unlike, alike = (
        np.max([entry["consensus"] for entry in engine.round(each)[1].losses if entry["purpose"] == "distillation"])
        for each in (state, state._replace(clients=same))
    )
    assert alike < 1e-10 < 1e-4 < unlike
    assert {image.tobytes() for image in np.asarray(state.method["images"])} <= {
        image.tobytes() for image in colours().images[180:]
    }


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedmd", "fedproto_heterogeneous"])
def test_clients_with_different_backbones_learn_resume_and_predict(method, tmp_path):
    config = colour_config(method, **PUBLIC | {"train__epochs": 4}, **BACKBONES)
    unbroken = c2.run(config, tmp_path / "run", data=colours())
    assert unbroken.report["client_accuracy"]["worst"] > 80 and unbroken.report["held_out"]["accuracy"][-1] > 80
    sent = 6 * (11 + 1) if method == "fedproto_heterogeneous" else 13 * 6
    assert unbroken.report["rounds"][1]["bytes_up"] == 3 * 4 * sent
    assert np.mean(c2.load(tmp_path / "run", client=1).predict(colours().images[::9]) == colours().labels[::9]) > 0.8
    assert "Worst client" in c2.report(tmp_path / "run").tables(only="further")

    (tmp_path / "run/results.json").unlink()
    shutil.rmtree(tmp_path / "run/checkpoints/round-0002")
    assert scores(c2.run(config, tmp_path / "run", data=colours())) == scores(unbroken)
    with pytest.raises(c2.C2PromptError, match="never exported"):
        c2.export(tmp_path / "run", tmp_path / "model")
    with pytest.raises(c2.C2PromptError, match="Give `client`"):
        c2.load(tmp_path / "run")


@pytest.mark.parametrize(
    ("method", "fields", "message"),
    [
        ("fed_lora", BACKBONES, "cannot have different backbones"),
        ("fedmd", {"method__publishes_unlabelled": False}, "sends to everyone"),
        ("fedproto_heterogeneous", {"aggregator__rule": "median"}, "no model leaves its client"),
        ("fedmd", BACKBONES | {"train__mixstyle": 0.5}, "one backbone's tokens"),
        ("fedmd", PUBLIC | {"scenario__rounds_per_phase": 1}, "second round"),
        ("ditto", {"train__clip_norm": 1.0}, "two models in one step"),
        ("kd3a", PUBLIC | {"aggregator__rule": "fedprox"}, "weighs its clients itself"),
        ("fade", PUBLIC | {"aggregator__rule": "median"}, "weighs its clients itself"),
        ("fed_lora", {"federation__backdoor_clients": (0,), "train__augment": "crop"}, "cut the patch"),
    ],
)
def test_what_has_no_meaning_is_refused(method, fields, message):
    with pytest.raises(c2.C2PromptError, match=message):
        play(engine_of(method, **fields), 1)


def paired_sums(old, new):
    return PairedSums(np.array(len(old)), old.sum(0), new.sum(0), old.T @ old, old.T @ new, new.T @ new)


@pytest.mark.parametrize("images", [5, 60])
def test_the_drift_is_scikit_learns_ridge(images):
    linear_model, random = pytest.importorskip("sklearn.linear_model"), np.random.default_rng(images)
    old = random.normal(2, 1, (images, 7))
    new = old @ random.normal(size=(7, 4)) + random.normal(1, 0.5, (images, 4))
    found, expected = fit_drift(paired_sums(old, new), 3.0), linear_model.Ridge(3.0).fit(old, new)
    assert_agree((found.matrix, found.offset), (expected.coef_.T, expected.intercept_), 1e-9)


def test_moved_statistics_are_those_of_the_new_features():
    random = np.random.default_rng(0)
    labels, matrix = random.integers(0, 3, 40_000), random.normal(size=(5, 4))
    old = random.normal(size=(3, 5))[labels] + random.normal(size=(len(labels), 5))
    new = old @ matrix + random.normal(1, 2, (len(labels), 4))

    def statistics(features):
        return {"images": np.bincount(labels), "sums": np.eye(3)[labels].T @ features, "gram": features.T @ features}

    drift = fit_drift(paired_sums(old[labels == 2], new[labels == 2]))
    assert_agree(drift.sums(statistics(old)), statistics(new), 0.03)


def moving(method, folder, **fields):
    """Learns three colours on one backbone, and then goes on to another with new images of all six."""
    fields |= {"scenario__phases": 1}
    c2.run(colour_config(method, **fields), folder / "old", data=colours(range(3)))
    later = {"origin__workdir": str(folder / "old"), "backbone__name": "random:small", "backbone__image_size": 12}
    return colour_config(method, **fields, **later), [colours(range(3)), colours(seed=1)]


def test_old_class_means_move_by_the_map_that_the_new_images_give(tmp_path):
    config, data = moving("ncm", tmp_path)
    config.backbone.image_size = 8
    engine, earlier = simulate(config, data=data), simulate(colour_config("ncm", scenario__phases=1), data=data[0])
    pixels, new, _ = map(np.concatenate, zip(*(images_of(engine, client, 1) for client in range(3)), strict=True))
    backbone = earlier.federation.backbone
    drift = fit_drift(paired_sums(np.asarray(backbone.finish(backbone.embed(pixels), 0), float), new))
    found = engine.init().method.head["weight"][:3]
    assert_agree(found, drift.means(play(earlier, 1).method.head["weight"]), 1e-3)

    _, queries, labels = map(np.concatenate, zip(*(images_of(engine, client) for client in range(3)), strict=True))
    distances = cdist(found, [queries[labels == label].mean(0) for label in range(3)])
    assert distances.diagonal().max() < 0.2 * distances[~np.eye(3, dtype=bool)].min()


def test_the_map_to_a_new_backbone_counts_an_image_that_clients_share_once(tmp_path, monkeypatch):
    config, data = moving("ncm", tmp_path, scenario="overlapping", scenario__slicing="by_phase")
    config.backbone.image_size = 8
    fit = mock.Mock(wraps=fit_drift)
    monkeypatch.setattr("c2prompt_jax.methods.backbone_change.fit_drift", fit)
    engine = simulate(config, data=data)
    engine.init()
    plan = engine.experiment.data.plan
    rows = [row for index in plan.holdings_in(1).values() for row in plan.holdings[index].rows]
    assert fit.call_args.kwargs["distinct_share"] == len(set(rows)) / len(rows) < 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "fields"), [("ridge", {"evaluation__novelty": "mahalanobis"}), ("c2prompt_plus", {})]
)
def test_a_federation_moves_to_another_backbone_resumes_and_exports(method, fields, tmp_path):
    config, data = moving(method, tmp_path, **fields)
    moved = c2.run(config, tmp_path / "new", data=data)
    assert moved.accuracy[-1].min() > 90
    assert "Earlier tasks" in c2.report(tmp_path / "new").tables(only="further")
    (tmp_path / "new/results.json").unlink()
    shutil.rmtree(tmp_path / "new/checkpoints/round-0004")
    shutil.rmtree(tmp_path / "old")
    assert scores(c2.run(config, tmp_path / "new", data=data)) == scores(moved)
    model = c2.load(c2.export(tmp_path / "new", tmp_path / "model"))
    assert np.mean(model.predict(colours().images) == colours().labels) > 0.9


def test_a_continuation_that_tests_nothing_is_reported(tmp_path):
    config, data = moving("ncm", tmp_path, evaluation__test=False, data__validation_share=0.3)
    config.backbone.update(name="random:tiny", image_size=8)
    c2.run(config, tmp_path / "new", data=data)
    assert "on validation images" in c2.report(tmp_path / "new").tables()


def test_a_method_without_class_statistics_cannot_move(tmp_path):
    config, data = moving("linear", tmp_path)
    config.backbone.image_size = 8
    with pytest.raises(c2.C2PromptError, match="Only a continuation of ncm"):
        c2.run(config, data=data)
