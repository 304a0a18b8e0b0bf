"""What a private run releases: its value, how far one unit can move it, its noise, and that nothing else shows."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import stats

import c2prompt_jax as c2
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import WithMemory
from c2prompt_jax.federation.privacy.mechanisms import WithPrivacy, clipped
from c2prompt_jax.methods.markers import unmarked
from c2prompt_jax.runner import preparation
from c2prompt_jax.runner.engine import Engine
from tests.colours import colour_config, colours
from tests.new_knowledge.test_unlabelled import table_of_sites
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, assert_updates_agree, difference, play, watching_updates

IMAGE = {"privacy__epsilon": 2.0, "privacy__unit": "image"}
SGD = {"privacy__epsilon": 2.0, "privacy__clip_norm": 0.01, "train__optimizer": "sgd", "train__epochs": 1}


def length(tree):
    return np.sqrt(sum(np.square(np.asarray(leaf, float)).sum() for leaf in jax.tree.leaves(tree)))


def without(plan, client, position=slice(None)):
    """The plan, with an image of that client's first task taken away, or all of them."""
    first = plan.tasks[0]
    train = {**first.train, client: np.delete(first.train[client], position)}
    return replace(plan, tasks=(replace(first, train=train), *plan.tasks[1:]))


def neighbour(engine, *removed):
    data = engine.experiment.data
    return Engine(replace(engine.experiment, data=replace(data, plan=without(data.plan, *removed))))


def released_statistics(engine):
    return {name: leaf for name, leaf in play(engine, 1).method.statistics.items() if "variance" not in name}


def first_update(engine, random=None):
    """Of a method whose state is its model."""
    backend, start = replace(engine.backend(Journal()), released=set()), engine.init()
    backend = backend if random is None else replace(backend, random=random)
    return difference(engine.server.play(start, backend, Journal())[0].method, start.method)


def test_without_noise_the_statistics_are_the_pooled_ones_of_unit_features(no_noise):
    engine = engine_of("ridge", **IMAGE)
    _, queries, labels = map(np.concatenate, zip(*(images_of(engine, client) for client in range(3)), strict=True))
    features, members = queries / np.linalg.norm(queries, axis=1, keepdims=True), np.eye(6)[labels]
    expected = {"images": members.sum(0), "sums": members.T @ features, "gram": features.T @ features}
    assert_agree(released_statistics(engine), expected)


def test_without_noise_the_private_head_is_scikit_learns_discriminant(no_noise):
    analysis = pytest.importorskip("sklearn.discriminant_analysis")
    engine = engine_of("c2prompt_plus", **IMAGE, method__shrinkage=1e-9)
    random, labels = np.random.default_rng(0), np.arange(600) % 6
    features = random.normal(size=(6, 5))[labels] + random.normal(size=(600, 5)) @ random.normal(size=(5, 5))
    statistics = {"images": np.full(6, 100.0), "sums": np.eye(6)[labels].T @ features, "gram": features.T @ features}
    head = engine.server.method.solve(statistics | {"noise_variance": 1e-12})
    found = (features @ head["weight"].T + head["bias"]) * 5 / 20
    expected = analysis.LinearDiscriminantAnalysis("lsqr").fit(features, labels).decision_function(features)
    assert_agree(found - found[:, :1], expected - expected[:, :1])


@pytest.mark.parametrize(("method", "fields"), [("ncm", {}), ("ridge", {"method__random_features": 11})])
def test_one_image_moves_the_statistics_by_the_bound(method, fields, no_noise):
    engine, random = engine_of(method, **IMAGE, **fields), np.random.default_rng(0)
    whole, bound = released_statistics(engine), engine.experiment.releases[0].bound
    for client in range(3):
        other = neighbour(engine, client, random.integers(len(engine.experiment.data.plan.tasks[0].train[client])))
        assert other.timeline == engine.timeline
        assert length(difference(whole, released_statistics(other))) == pytest.approx(bound, rel=1e-4)


def test_one_client_moves_the_statistics_by_the_bound(no_noise):
    engine = engine_of("ridge", privacy__epsilon=2.0, privacy__clip_norm=3.0)
    whole = released_statistics(engine)
    for client in range(3):
        assert length(difference(whole, released_statistics(neighbour(engine, client)))) == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    ("method", "fields"),
    [
        ("linear", {}),
        pytest.param("linear", {"train__augment": "crop", "train__fixed_crops": 4}, marks=pytest.mark.slow),
        pytest.param("fedavg", {}, marks=pytest.mark.slow),
    ],
)
def test_one_client_moves_the_mean_update_by_its_share_of_the_bound(method, fields, no_noise):
    engine = engine_of(method, **SGD, **fields)
    whole = first_update(engine)
    for client in range(3):
        other = neighbour(engine, client)
        assert other.timeline == engine.timeline
        assert length(difference(whole, first_update(other))) == pytest.approx(0.01 / 3, rel=1e-3)


def test_the_model_moves_by_the_unweighted_mean_of_the_clipped_updates(no_noise):
    with watching_updates() as updates:
        found = first_update(engine_of(**SGD))
    own = [jax.tree.map(lambda leaf, client=client: leaf[client], updates[0]) for client in range(3)]
    assert min(map(length, own)) > 0.01
    expected = {name: sum(0.01 * each[name] / length(each) for each in own) / 3 for name in own[0]}
    assert_updates_agree({name: rows[0] for name, rows in found.items()}, expected)


@pytest.mark.parametrize("seed", range(5))
def test_clipping_keeps_a_short_update_and_drops_one_that_is_not_finite(seed):
    random = np.random.default_rng(seed)
    update = {"a": random.normal(size=(3, 4)).astype(np.float32) * 10.0 ** random.integers(-3, 30), "b": np.ones(2)}
    assert length(clipped(update, 0.5)) == pytest.approx(0.5, rel=1e-6)
    assert_agree(clipped(update, 2 * length(update)), update, 0)
    update["b"][0] = [np.nan, np.inf][seed % 2]
    assert length(clipped(update, 0.5)) == 0


def assert_standard_normal(values):
    assert len(values) > 2000 and abs(np.std(values) - 1) < 0.05 and stats.kstest(values, "norm").pvalue > 1e-3


def test_the_noise_of_the_statistics_has_the_stated_deviation_and_is_not_the_seeds():
    engine, random = engine_of("ridge", **IMAGE), np.random.default_rng(0)
    deviation, method = engine.experiment.releases[0].noise_std, engine.server.method

    def release(**options):
        backend = WithMemory(replace(engine.backend(Journal()), released=set(), **options), {})
        return method.gather_privately(c2.methods.Clients(backend, engine.federation, engine.timeline.round(0)))

    draws = jax.tree.map(lambda *each: np.array(each), *(release(random=random) for _ in range(100)))
    noise = {name: (values - values.mean(0)) / deviation for name, values in draws.items()}
    assert_standard_normal(np.append(noise["sums"][:, :3], noise["images"][:, :3]))
    assert_standard_normal(np.diagonal(noise["gram"], axis1=1, axis2=2).ravel())
    assert_standard_normal(noise["gram"][:, *np.triu_indices(32, 1)].ravel() * 2**0.5)  # Each stands for two entries.
    assert not draws["sums"][:, 3:].any() and (draws["noise_variance"] == deviation**2).all()
    assert (release()["gram"] != release()["gram"]).all()


def test_the_noise_of_the_updates_has_the_stated_deviation():
    engine, random = engine_of(**SGD), np.random.default_rng(0)
    draws = np.array([first_update(engine, random)["weight"][0] for _ in range(60)])
    assert_standard_normal(((draws - draws.mean(0)) / (engine.experiment.releases[0].noise_std / 3)).ravel())


def test_each_client_is_sampled_by_itself_and_the_mean_divides_by_the_expected_number(no_noise):
    engine, random = engine_of(**SGD, privacy__sample_rate=0.4), np.random.default_rng(0)
    sizes = []
    for _ in range(100):
        with watching_updates() as updates:
            moved = length(first_update(engine, random))
        sizes.append(int(np.abs(updates[0]["bias"]).any(1).sum()))
        assert sizes[-1] > 1 or moved == pytest.approx(sizes[-1] * 0.01 / 1.2, abs=1e-6)
    assert stats.chisquare(np.bincount(sizes), 100 * stats.binom.pmf(range(4), 3, 0.4)).pvalue > 1e-3


@pytest.mark.parametrize(("method", "fields"), [("c2prompt_plus", IMAGE), ("linear", SGD)])
def test_nothing_but_the_releases_shows_whether_a_client_had_images(method, fields, tmp_path, monkeypatch, capsys):
    """The two runs are made to release the same, so whatever still differs was not accounted for."""
    monkeypatch.setattr("c2prompt_jax.federation.privacy.mechanisms.clipped", lambda tree, bound: zeros(tree))
    monkeypatch.setattr("c2prompt_jax.federation.privacy.mechanisms.unmarked", lambda tree: zeros(unmarked(tree)))
    monkeypatch.setattr(WithPrivacy, "_noise", lambda self, like: np.random.default_rng(0).normal(size=like.shape))
    monkeypatch.setattr("time.monotonic", lambda: 0.0)
    participation, shown = preparation.with_participation, []
    monkeypatch.chdir(tmp_path)
    for _ in ("with", "without"):
        for folder in list(tmp_path.iterdir()):
            shutil.rmtree(folder)
        c2.run(colour_config(method, **fields, runtime__quiet=False), "run", data=colours())
        c2.export("run", "model")
        files = [*Path("run").glob("*.*"), *Path("model").iterdir()]
        shown.append({file.name: file.read_bytes() for file in files} | {"output": capsys.readouterr()})
        monkeypatch.setattr(
            preparation, "with_participation", lambda plan, *others: participation(without(plan, 1), *others)
        )
    assert shown[0] == shown[1] and "Private for each" in shown[0]["output"].out
    results = json.loads(shown[0]["results.json"])
    assert results["client_accuracy"] is None and results["rounds"][0]["loss"] is None and not shown[0]["losses.jsonl"]
    assert "private for each" in c2.report("run").tables()


def zeros(tree):
    return jax.tree.map(np.zeros_like, tree)


def test_a_later_release_leaves_the_means_of_other_classes_alone():
    engine = engine_of("ncm", privacy__epsilon=0.05, privacy__unit="image")  # Noise outweighs every count.
    first = play(engine, 2)
    second = engine.round(first)[0]
    assert_agree(second.method.head["weight"][:3], first.method.head["weight"][:3], 1e-6)


@pytest.mark.parametrize("method", ["ncm", "ridge", "c2prompt_plus"])
@pytest.mark.parametrize("unit", ["image", "client"])
def test_with_a_large_budget_a_private_head_learns(method, unit, seeded_noise):
    config = colour_config(method, privacy__epsilon=1000, privacy__unit=unit)
    assert c2.run(config, data=colours()).accuracy[-1].min() > 80


def test_a_site_has_every_class_whatever_its_images_are(tmp_path):
    config = colour_config("ncm", "overlapping", **IMAGE, data__path=table_of_sites(tmp_path, "colour 0"))
    tasks = c2.run(config).report["tasks"]
    assert [(task["classes"], task["train_counts"]) for task in tasks] == [(list(range(6)), [[1] * 6])] * 3
