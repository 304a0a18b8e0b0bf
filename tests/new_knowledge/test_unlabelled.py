"""Clients without labels, and the methods that learn from them."""

import csv
import itertools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image
from scipy.special import softmax

import c2prompt_jax as c2
from c2prompt_jax.methods import Batch
from c2prompt_jax.methods.unlabelled import fade, kd3a
from tests.colours import colour_config, colours, scores
from tests.probes import engine_of, images_of
from tests.toys import assert_agree, assert_identical, difference, play, simulate

DOTS = {"scenario__unlabelled": "dots", "scenario__groups": 3, "train__epochs": 2}
FIELDS = {
    "kd3a": {"method__gate": (0.3, 0.4)},
    "fade": {},
    "fedema": {"train__augment": "crop"},
    "fedmd": {},
    "ridge": {"method__pseudo_labels": True},
}


def with_a_test_split(shuffled=()):
    """The training labels of the `shuffled` domains change places."""
    train, test = colours(), colours(seed=1)
    labels, chosen = train.labels.copy(), np.isin(train.domains, shuffled)
    labels[chosen] = np.random.default_rng(0).permutation(labels[chosen])
    return c2.Arrays(
        train.images, labels, test.images[::5], test.labels[::5], domains=train.domains, test_domains=test.domains[::5]
    )


@pytest.mark.parametrize(
    "method", [name if name == "ridge" else pytest.param(name, marks=pytest.mark.slow) for name in FIELDS]
)
def test_shuffled_labels_change_nothing_and_the_run_resumes(method, tmp_path):
    config = colour_config(method, "domains", **DOTS, **FIELDS[method])
    unbroken = c2.run(config, tmp_path, data=with_a_test_split())
    engines = [simulate(config, data=with_a_test_split(domains)) for domains in ((), ["dots"])]
    assert engines[0].timeline.round(0).unlabelled.tolist() == [False] * 3 + [True]
    assert_identical(*((state.method, state.clients) for state in (play(engine, 2) for engine in engines)))
    assert unbroken.report["held_out"]["name"] == "dots" and unbroken.report["held_out"]["accuracy"][-1] > 80

    (tmp_path / "results.json").unlink()
    shutil.rmtree(tmp_path / "checkpoints/round-0002")
    assert scores(c2.run(config, tmp_path, data=with_a_test_split())) == scores(unbroken)


def test_another_method_leaves_the_unlabelled_client_out_and_is_paired_with_one_that_adapts():
    plain, adapted = (
        c2.run(colour_config("ncm", "domains", **DOTS, method__pseudo_labels=uses), data=colours()).report
        for uses in (False, True)
    )
    assert "no use for the 24 images without labels" in " ".join(plain["notes"])
    assert plain["provenance"]["data_fingerprint"] == adapted["provenance"]["data_fingerprint"]
    assert (plain["tasks"][0]["unlabelled_images"], adapted["tasks"][0]["unlabelled_images"]) == (None, [0, 24])


def test_pseudo_labels_add_each_image_to_the_class_that_the_labelled_clients_head_gives_it():
    engine = engine_of("ncm", scenario="domains", **DOTS, method__pseudo_labels=True)
    _, queries, labels = map(np.concatenate, zip(*(images_of(engine, client) for client in range(3)), strict=True))
    means, own = np.array([queries[labels == label].mean(0) for label in range(6)]), images_of(engine, 3)[1]
    labels, queries = np.append(labels, np.square(own[:, None] - means).sum(2).argmin(1)), np.vstack([queries, own])
    assert_agree(
        play(engine, 1).method.head["weight"], np.array([queries[labels == label].mean(0) for label in range(6)])
    )


def table_of_sites(folder, mark, owner="client"):
    """Site C has labels for its test images only."""
    data, lines = colours(), [("path", "label", owner, "split")]
    for row in range(0, 180, 2):
        Image.fromarray(data.images[row]).save(folder / f"{row}.png")
        site, split = "ABC"[row // 60], "test" if row % 10 == 0 else "train"
        label = mark if (site, split) == ("C", "train") else f"colour {data.labels[row]}"
        lines.append((f"{row}.png", label, site.lower() if row % 4 else site, split))
    with (folder / "images.csv").open("w", newline="") as file:
        csv.writer(file).writerows(lines)
    return str(folder / "images.csv")


@pytest.mark.parametrize(("mark", "owner"), [("", "client"), ("NA", "client"), ("", "domain")])
def test_in_a_table_a_client_or_domain_without_training_labels_is_unlabelled(mark, owner, tmp_path):
    config = colour_config("ncm", "overlapping" if owner == "client" else "domains", method__pseudo_labels=True)
    config.data.path = table_of_sites(tmp_path, mark, owner)
    if owner == "domain":
        config.scenario.update(held_out=None, clients=2)
    report = c2.run(config, tmp_path / "run").report
    assert report["tasks"][0]["unlabelled_images"] == [0, 24] and len(report["class_names"]) == 6
    assert report["held_out"]["images"] == 6 and report["held_out"]["accuracy"] == [100]
    with (tmp_path / "run/predictions.csv").open() as file:
        assert [line["label"] for line in csv.DictReader(file) if line["split"] == "unlabelled"] == [""] * 24


def test_a_site_without_labels_cannot_bring_images_of_a_later_phase(tmp_path):
    config = colour_config("ncm", "overlapping", method__pseudo_labels=True, data__path=table_of_sites(tmp_path, ""))
    header, *lines = (tmp_path / "images.csv").read_text().splitlines()
    phased = [f"{line},{int(index >= 30)}" for index, line in enumerate(lines)]
    (tmp_path / "images.csv").write_text("\n".join([f"{header},phase", *phased]))
    with pytest.raises(c2.C2PromptError, match=r"(?i)gives a later one for: C"):
        c2.run(config)


def test_one_domain_is_held_out_or_unlabelled():
    with pytest.raises(c2.C2PromptError, match=r"scenario\.held_out is dots"):
        engine_of("kd3a", scenario="domains", scenario__unlabelled="rows")


def test_fades_encoder_gets_the_discriminators_gradient_times_the_factor():
    engine = engine_of("fade", scenario="domains", **DOTS)
    method, backbone, state = engine.server.method, engine.federation.backbone, engine.init().method
    hidden = backbone.encode(images_of(engine, 3)[0][:5], 7)
    batch = Batch(None, hidden, None, np.zeros(5, int), np.ones(5, bool), np.ones(6, bool), labelled=np.zeros(5, bool))
    params = {
        "encoder": jax.tree.map(lambda leaf: leaf + 0.1, state["model"]["encoder"]),
        "discriminator": state["discriminator"],
    }

    @jax.jit
    @jax.grad
    def found(params):
        loss = fade.AdversarialLoss(method.encoder, 1.0, fade.reversal_factor(0.2))
        return sum(
            loss.terms(backbone, {"prompts": params, "head": state["model"]["head"]}, None, batch)[0].values()
        ).sum()

    @jax.jit
    @jax.grad
    def ordinary(params):
        features = method.encoder.features(backbone, params["encoder"], hidden, None)
        return jnp.log1p(jnp.exp(fade.apply_perceptron(params["discriminator"], features))).sum()

    expected = ordinary(params)
    expected["encoder"] = jax.tree.map(lambda leaf: -(2 / (1 + np.exp(-2)) - 1) * leaf, expected["encoder"])
    assert_agree(found(params), expected)


@pytest.mark.slow
def test_fade_starts_with_the_sources_and_then_weighs_both_sides_equally():
    engine = engine_of("fade", scenario="domains", **DOTS)
    first, log = engine.round(engine.init())
    assert [entry["client"] for entry in log.losses] == [0, 1, 2]
    second, log = engine.round(first)
    expected = jax.tree.map(
        lambda leaf: np.average(leaf, 0, [1, 1, 1, 3]), difference(log.uploads.prompts, log.uploads.previous)
    )
    assert_agree(
        difference(second.method["discriminator"], first.method["discriminator"]), expected["discriminator"], 1e-3
    )


@pytest.mark.parametrize("count", [1, 2, 4])
def test_shapley_values_are_the_mean_gains_over_all_orders_and_add_up_to_the_whole(count):
    votes = np.random.default_rng(count).uniform(size=(count, 9, 3))
    quality = np.einsum("sm,mbc->sbc", kd3a.subsets_of(count), votes).max(2).sum(1)
    gains = np.zeros(count)
    for order in (orders := list(itertools.permutations(range(count)))):
        gains[list(order)] += np.diff(np.cumsum(votes[list(order)], 0).max(2).sum(1), prepend=0) / len(orders)
    assert_agree(kd3a.shapley_values(quality), gains, 1e-12)
    assert kd3a.shapley_values(quality).sum() == pytest.approx(votes.sum(0).max(1).sum())


def test_kd3a_weighs_the_sources_by_their_votes_on_the_targets_images():
    fields = {"method__tunes": "head", "method__gate": (0.7, 0.9)}
    engine = engine_of("kd3a", scenario="domains", **DOTS, **fields)
    state, log = engine.round(engine.init())
    heads = jax.tree.map(lambda leaf: np.asarray(leaf[:3], float), log.uploads.heads)
    probabilities = softmax(
        np.einsum("bd,mcd->mbc", images_of(engine, 3)[1], heads["weight"]) + heads["bias"][:, None], 2
    )
    votes = probabilities * (probabilities > 0.7)
    values = kd3a.shapley_values(np.einsum("sm,mbc->sbc", kd3a.subsets_of(3), votes).max(2).sum(1))
    target = votes.any((0, 2)).mean() / 4
    assert_agree(state.method["weights"] / 4, 0.9 / 4 + 0.1 * np.append((1 - target) * values / values.sum(), target))
    assert target > 0 and np.ptp(values) > 0.1 * values.mean()
    assert_agree(jax.tree.map(lambda leaf: leaf[:3], state.method["heads"]), heads, 1e-6)
    assert_agree(state.method["model"]["head"], jax.tree.map(lambda leaf: leaf[3], log.uploads.statistics["head"]))


@pytest.mark.slow
@pytest.mark.parametrize("own_share", [0.0, 0.7])
def test_fedema_starts_a_client_between_its_own_network_and_the_average(own_share, monkeypatch):
    fields = {"method__own_share": own_share, "method__encoder_learning_rate": 0.02, "method__target_decay": 0.0}
    engine = engine_of("fedema", scenario="domains", **DOTS, **FIELDS["fedema"], **fields)
    first, log = engine.round(engine.init())
    own, average = log.uploads.prompts, first.method["online"]
    assert_agree(average, jax.tree.map(lambda leaf: leaf.mean(0), own))
    assert_agree(first.clients["networks"]["target"]["encoder"], own["encoder"], 1e-6)

    engine.server.method.recipe = engine.server.method.recipe._replace(learning_rate=0.0)
    expected = jax.tree.map(lambda mine, mean: own_share * mine + (1 - own_share) * mean, own, average)
    assert_agree(engine.round(first)[1].uploads.prompts, expected)


@pytest.mark.slow
def test_fedemas_encoder_owes_nothing_to_any_label():
    fields = {"scenario__groups": 3, "scenario__max_train_per_class": None, "train__epochs": 1}
    config, data = colour_config("fedema", "domains", **fields, **FIELDS["fedema"]), with_a_test_split()
    engine = simulate(config, data=data)
    state = play(engine, 2)
    engine = simulate(config, data=data)
    labels = engine.experiment.data.catalogue.labels
    labels[: len(data.labels)] = np.random.default_rng(0).permutation(labels[: len(data.labels)])
    shuffled = play(engine, 2)
    assert_identical(shuffled.method["online"], state.method["online"])
    assert not np.allclose(shuffled.method["ridge"]["weight"], state.method["ridge"]["weight"])
