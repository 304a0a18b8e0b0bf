"""How the baselines merge their clients' models, against least squares and sums in float64."""

import jax
import numpy as np
import pytest
from scipy.special import softmax

from c2prompt_jax.base.arrays import in_float64
from c2prompt_jax.methods import for_each_client
from c2prompt_jax.methods.low_rank import lorm
from c2prompt_jax.methods.parts.tuning import ModelLoss
from tests.probes import clients_of, engine_of, images_of
from tests.toys import assert_agree, assert_identical, difference, play

SGD = {"train__optimizer": "sgd", "train__epochs": 2, "method__encoder_learning_rate": None}


def least_squares(inputs, matrices, off_diagonal=1.0):
    """The matrix whose outputs are nearest to each client's on its inputs. Further rows stand for the shrinking."""
    rows = [
        np.vstack([off_diagonal**0.5 * own, (1 - off_diagonal) ** 0.5 * np.diag(np.linalg.norm(own, axis=0))])
        for own in (np.asarray(each, float).reshape(-1, each.shape[-1]) for each in inputs)
    ]
    return np.linalg.lstsq(np.vstack(rows), np.vstack(list(map(np.matmul, rows, matrices))))[0]


def first_round(method, scenario="class_incremental", **changes):
    """The engine, the server's update in its first round, and each client's model and update, trained apart."""
    engine = engine_of(method, scenario=scenario, **SGD, **changes)
    method, start = engine.server.method, engine.init().method["model"]
    copies, loss = for_each_client(engine.federation, start), ModelLoss(method.encoder)
    trained = clients_of(engine)[0].minimise("training", loss, copies, method.recipe).params
    models = [jax.tree.map(lambda leaf, client=client: leaf[client], trained) for client in range(3)]
    merged = difference(play(engine, 1).method["model"], start)
    return engine, merged, models, [difference(model, start) for model in models]


@jax.jit
def _inputs(backbone, weights, pixels):
    tuned = backbone.with_weights(weights)
    hidden = tuned.encode(pixels, 7)
    layers = tuned.layer_inputs(hidden, 7, [7], ["query", "key", "value", "output", "expand", "contract"])[7]
    return layers | {"head": tuned.finish(hidden, 7)}


def inputs_of(engine, model, client):
    """What each linear layer of a client's model reads of its images."""
    pixels = images_of(engine, client)[0]
    padded = _inputs(engine.federation.backbone, model["encoder"], np.resize(pixels, (40, 8, 8, 3)))
    return {name: np.asarray(values[: len(pixels)], float) for name, values in padded.items()}


def mean_by_images(engine, updates, *path):
    for name in path:
        updates = [update[name] for update in updates]
    return np.average(updates, axis=0, weights=engine.timeline.round(0).class_counts.sum(1))


def test_regmean_merges_each_row_of_the_head_over_the_clients_that_train_it():
    engine, merged, models, updates = first_round("regmean", "overlapping")
    features = [inputs_of(engine, model, client)["head"] for client, model in enumerate(models)]
    for label in range(6):
        if owners := [client for client in range(3) if label in images_of(engine, client)[2]]:
            rows = [updates[client]["head"]["weight"][label][:, None] for client in owners]
            expected = least_squares([features[client] for client in owners], rows, 0.5)
            assert_agree(merged["head"]["weight"][label], expected[:, 0], 1e-3)


def test_fedavg_averages_each_row_of_the_head_over_the_clients_that_train_it():
    """The weight decay moves every row at every client."""
    engine, merged, _, updates = first_round("fedavg", "overlapping", train__weight_decay=0.1)
    path = "encoder", "blocks", "expand", "kernel"
    assert_agree(merged["encoder"]["blocks"]["expand"]["kernel"], mean_by_images(engine, updates, *path), 1e-3)
    holders = [[label in images_of(engine, client)[2] for client in range(3)] for label in range(6)]
    assert {1, 2} <= set(np.sum(holders, 1))
    weights = holders * engine.timeline.round(0).class_counts.sum(1)
    rows = np.einsum("ck,kcd->cd", weights, [update["head"]["weight"] for update in updates])
    assert_agree(merged["head"]["weight"], rows / weights.sum(1, keepdims=True).clip(1), 1e-3)


def test_regmean_solves_least_squares_on_the_stacked_inputs():
    engine, merged, models, updates = first_round("regmean")
    inputs = [inputs_of(engine, model, client) for client, model in enumerate(models)]
    for layer in ("query", "key", "value", "output", "expand", "contract"):
        matrices = [update["encoder"]["blocks"][layer]["kernel"][0] for update in updates]
        expected = least_squares([own[layer] for own in inputs], matrices, 0.5)
        assert_agree(merged["encoder"]["blocks"][layer]["kernel"][0], expected, 1e-3)
    heads = [update["head"]["weight"][:3].T for update in updates]
    assert_agree(merged["head"]["weight"][:3].T, least_squares([own["head"] for own in inputs], heads, 0.5), 1e-3)
    assert_agree(merged["head"]["bias"][:3], mean_by_images(engine, updates, "head", "bias")[:3], 1e-3)
    assert not merged["head"]["weight"][3:].any()  # Weight decay does not reach the rows of later tasks.


def fisher_of_head(engine, model, client):
    """The gradient of log p(y|x) in a row is (1 for the label's, less the row's probability) times the feature."""
    features, labels = inputs_of(engine, model, client)["head"], images_of(engine, client)[2]
    probabilities = softmax(features @ np.asarray(model["head"]["weight"]).T[:, :3] + model["head"]["bias"][:3], axis=1)
    slopes = (np.eye(3)[labels] - probabilities)[..., None] * features[:, None]
    return np.tensordot(probabilities[range(len(labels)), labels], np.square(slopes), 1)


def test_fisher_avg_weighs_each_value_by_the_trained_models_information():
    engine, merged, models, updates = first_round("fisher_avg")
    weights = [fisher_of_head(engine, model, client) for client, model in enumerate(models)]
    expected = np.average([update["head"]["weight"][:3] for update in updates], axis=0, weights=weights)
    assert_agree(merged["head"]["weight"][:3], expected, 1e-3)
    assert not merged["head"]["weight"][3:].any()


def test_ewc_keeps_the_last_model_and_the_mean_information_of_all_images():
    engine = engine_of("ewc", **SGD)
    old_model, state = play(engine, 2).method["model"], play(engine, 3).method
    total = sum(fisher_of_head(engine, old_model, client) for client in range(3))
    assert_agree(state["fisher"]["head"]["weight"][:3], total / 36, 1e-3)
    assert_identical(state["anchor"], old_model)


@pytest.mark.parametrize("seed", range(3))
def test_lorm_solves_least_squares_for_one_factor(seed):
    """Its diagonal Gram matrices are exact for inputs whose columns are orthogonal."""
    random = np.random.default_rng(seed)
    inputs = np.linalg.qr(random.normal(size=(4, 20, 7)))[0] * random.uniform(0.1, 3, (4, 1, 7))
    downs, ups = random.normal(size=(4, 1, 7, 3)), random.normal(size=(4, 1, 3, 5))
    diagonals = np.square(inputs).sum(1, keepdims=True)
    assert_agree(lorm.merge_up(downs[0], ups, diagonals)[0], least_squares(inputs @ downs[0], ups[:, 0]), 1e-9)
    whole = least_squares(inputs, downs[:, 0] @ ups[0])
    assert_agree(lorm.merge_down(downs[0], downs, diagonals)[0] @ ups[0, 0], whole, 1e-9)
    merged = in_float64(lorm.merge_phases({"layer": {"down": downs, "up": ups}}, {"layer": diagonals})["layer"])
    assert_agree((merged["down"] @ merged["up"])[0], least_squares(inputs, (downs @ ups)[:, 0]))


def test_lorm_trains_its_factors_in_turn_and_merges_the_head_by_least_squares():
    engine = engine_of("lorm", **SGD)
    state, encoder, backbone = engine.init(), engine.server.method.encoder, engine.federation.backbone
    features_of = jax.jit(lambda lora, pixels: encoder.of_pixels(backbone, lora, pixels))
    for trained, fixed in ("up", "down"), ("down", "up"):
        before, (state, log) = state.method["lora"], engine.round(state)
        for name, change in difference(state.method["lora"], before).items():
            assert change[trained][0].any() and not change[trained][1].any()
            assert not change[fixed].any() and not np.any(log.uploads.updates[name][fixed])
    features = []
    for client in range(3):
        lora, pixels = jax.tree.map(lambda leaf, k=client: leaf[k], log.uploads.prompts), images_of(engine, client)[0]
        features.append(features_of(lora, np.resize(pixels, (40, 8, 8, 3)))[: len(pixels)])
    expected = least_squares(features, np.asarray(log.uploads.heads["weight"]).mT, 0.5)
    assert_agree(state.method["head"]["weight"][:3].T, expected)
