"""The baselines, against NumPy, scikit-learn and their sizes worked by hand."""

from dataclasses import replace

import jax
import numpy as np
import pytest
from scipy.special import erf, softmax
from sklearn.linear_model import Ridge
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import NearestCentroid

import c2prompt_jax as c2
from c2prompt_jax.backbone.random import random_architecture, random_backbone
from c2prompt_jax.config import resolve
from c2prompt_jax.equations.ridge import choose_regulariser
from c2prompt_jax.federation.modes import Federated
from c2prompt_jax.federation.server import Server
from c2prompt_jax.methods.parts.prompts.prefix_slots import PrefixSlots
from c2prompt_jax.methods.prompting import fed_dual, fed_l2p
from c2prompt_jax.runner.results import parameters_of
from c2prompt_jax.scenarios.timeline import TaskOutline, Timeline
from tests.colours import colour_config, colours
from tests.pictures import garments
from tests.toys import assert_agree, assert_identical, clients_of, play, simulate

BACKBONE = random_backbone(random_architecture("random:tiny", 8))
RANDOM = np.random.default_rng(0)
HIDDEN, QUERY = RANDOM.normal(size=(3, 17, 32)).astype(np.float32), RANDOM.normal(size=(3, 32)).astype(np.float32)


def plain_feature(tokens, start, prefixes):
    """One image [S, D] through the blocks from `start`, head by head. `prefixes` maps a block to (keys, values)."""

    def norm(x, p):
        return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6) * p["scale"] + p["bias"]

    def dense(x, p):
        return x @ p["kernel"] + p["bias"]

    x = tokens.astype(float)
    for index in range(start, 8):
        block = jax.tree.map(lambda leaf, index=index: leaf[index].astype(float), BACKBONE.blocks)
        q, k, v = (dense(norm(x, block["attention_norm"]), block[name]) for name in ("query", "key", "value"))
        if index in prefixes:
            k, v = np.vstack([prefixes[index][0], k]), np.vstack([prefixes[index][1], v])
        heads = [softmax(q[:, h] @ k[:, h].T / 4, axis=1) @ v[:, h] for h in (slice(16), slice(16, 32))]
        x = x + dense(np.hstack(heads), block["output"])
        wide = dense(norm(x, block["mlp_norm"]), block["expand"])
        x = x + dense(wide * (1 + erf(wide / 2**0.5)) / 2, block["contract"])
    return norm(x[0], BACKBONE.final_norm)


def cosines(query, keys):
    return keys @ query / np.linalg.norm(keys, axis=-1) / np.linalg.norm(query)


@pytest.mark.parametrize("unroll", [False, True])
def test_prefix_attention(unroll):
    prefixes = {
        block: RANDOM.normal(size=(3, size, 32)).astype(np.float32) for block, size in ((1, 4), (2, 6), (7, 10))
    }
    found = jax.jit(lambda net: net.finish(HIDDEN, 0, prefixes=prefixes))(BACKBONE.prepared("float32", unroll, unroll))
    for row in range(3):
        assert_agree(found[row], plain_feature(HIDDEN[row], 0, {b: np.split(p[row], 2) for b, p in prefixes.items()}))


def test_l2p_takes_each_images_nearest_prompts_and_favours_rare_ones():
    settings = fed_l2p.Settings(blocks=(5, 6), pool_size=7, prompt_length=4, top_prompts=3)
    pool = {"K": RANDOM.normal(size=(2, 7, 32)), "P": RANDOM.normal(size=(2, 7, 4, 32))}
    frequency = RANDOM.dirichlet(np.ones(7), 2)
    features, key_loss, _ = jax.jit(fed_l2p.features, static_argnums=1)(
        BACKBONE, settings, pool, HIDDEN, QUERY, frequency
    )
    for row in range(3):
        near = cosines(QUERY[row], pool["K"])
        chosen = np.argsort(-(1 - frequency * (1 - near)))[:, :3]
        picked = {5 + e: pool["P"][e, chosen[e]] for e in range(2)}
        prefixes = {block: (np.vstack(prompts[:, :2]), np.vstack(prompts[:, 2:])) for block, prompts in picked.items()}
        assert_agree(features[row], plain_feature(HIDDEN[row], 5, prefixes))
        assert_agree(key_loss[row], sum(1 - near[e, chosen[e]].mean() for e in range(2)))


def test_dual_takes_each_blocks_nearest_allowed_expert():
    settings, allowed = fed_dual.Settings(shared_blocks=(4,), blocks=(5, 6)), np.array([True, False, True, True, False])
    shapes = {"K": (2, 5, 32), "P": (2, 5, 6, 32), "shared": (1, 4, 32)}
    prompts = {name: RANDOM.normal(size=shape) for name, shape in shapes.items()}
    features, _ = jax.jit(fed_dual.features, static_argnums=1)(BACKBONE, settings, prompts, HIDDEN, QUERY, allowed)
    for row in range(3):
        best = (cosines(QUERY[row], prompts["K"]) - 9 * ~allowed).argmax(1)
        chosen = {4: prompts["shared"][0], 5: prompts["P"][0, best[0]], 6: prompts["P"][1, best[1]]}
        assert_agree(features[row], plain_feature(HIDDEN[row], 4, {b: np.split(p, 2) for b, p in chosen.items()}))


@pytest.mark.parametrize("method", ["fed_l2p", "fed_coda", "fed_cprompt"])
@pytest.mark.slow
def test_what_the_server_keeps(method):
    simulation = simulate(colour_config(method, "overlapping"), data=colours())
    state, log = simulation.round(simulation.init())
    new, old = np.asarray(log.uploads.prompts["P"], float), np.asarray(log.uploads.previous["P"], float)
    parts = np.asarray(log.uploads.images / log.uploads.images.sum())
    if method == "fed_l2p":
        assert_agree(state.method.pool["P"], np.tensordot(parts, new, 1))
    elif method == "fed_coda":
        assert_identical(state.method.pool["P"][:3], new)
    else:
        whole_pools = [np.where((np.arange(3) == client)[:, None, None, None, None], new, old) for client in range(3)]
        assert_agree(state.method.pool["P"][:3], np.tensordot(parts, whole_pools, 1))
    assert_identical(state.method.heads["weight"][:3], log.uploads.heads["weight"])


@pytest.mark.slow
def test_the_contrastive_hinge_spans_micro_batches():
    """One step over a whole batch, cut in three, with the hinge open at one client and shut at another."""
    sgd = {"train__optimizer": "sgd", "train__epochs": 1, "train__batch_size": 18, "runtime__micro_batch": 6}
    simulation = simulate(colour_config("fed_cprompt", "overlapping", **sgd, scenario__share=0.19), data=colours())
    method, now = simulation.server.method, simulation.timeline.round(3)
    played = play(simulation, 3)
    state = replace(played.method, phase_pool=jax.tree.map(lambda leaf: -leaf[..., ::-1], played.method.pool))
    slots = PrefixSlots(method.settings, method.federation)
    store, _, form, shape = simulation.experiment.data.training_images

    def distances(prompts, client):
        held, task = simulation.device_cache.held[client], now.task_ids[client]
        hidden = BACKBONE.encode(store.load(held.rows, form, shape) / np.float32(255), 7)
        pool = jax.tree.map(lambda leaf, own: leaf.at[task].set(own), state.pool, prompts)
        f, f_r, f_p = (
            slots.prefixer(each, now).features(simulation.frozen.backbone, hidden, BACKBONE.finish(hidden, 7))
            for each in (pool, state.pool, state.phase_pool)
        )
        logits = f @ state.heads["weight"][task].T + state.heads["bias"][task]
        cross_entropy = -jax.nn.log_softmax(logits)[np.arange(len(f)), held.labels].mean()
        return cross_entropy, (1000 * jax.numpy.square(f - f_r) - 10 * jax.numpy.square(f - f_p)).sum()

    starts = [jax.tree.map(lambda leaf, task=task: leaf[task], state.pool) for task in now.task_ids]
    sums = [float(distances(starts[client], client)[1]) for client in range(3)]
    method.settings = replace(method.settings, margin=-(min(sums) + max(sums)) / 2)
    _, uploads = method.train(state, now, clients_of(simulation, played))
    for client in (np.argmin(sums), np.argmax(sums)):

        def loss(prompts, client=client):
            cross_entropy, contrast = distances(prompts, client)
            return cross_entropy + jax.nn.relu(method.settings.margin + contrast)

        step = jax.tree.map(lambda slope: -0.02 * slope, jax.jit(jax.grad(loss))(starts[client]))
        assert_agree(uploads.updates["P"][client], step["P"], 5e-3)


@pytest.mark.parametrize(
    ("scenario", "changes"),
    [
        ("class_incremental", {"scenario__beta": 0.01, "scenario__max_train_per_class": None}),
        ("class_incremental", {"scenario__beta": 100, "scenario__max_train_per_class": None, "train__augment": "crop"}),
        ("overlapping", {}),
        ("overlapping", {"federation__mode": "central"}),
    ],
)
@pytest.mark.parametrize(("method", "random_features"), [("ncm", 0), ("ridge", 0), ("ridge", 50)])
def test_solved_heads_equal_scikit_learn_on_the_pooled_images(method, random_features, scenario, changes):
    options = {"method__regulariser": 3.0, "method__random_features": random_features} if method == "ridge" else {}
    simulation = simulate(colour_config(method, scenario, **options, **changes), data=garments())
    model, data = simulation.model(play(simulation, 4)), simulation.experiment.data
    rows, tested = np.concatenate([holding.rows for holding in data.plan.holdings]), data.plan.tasks[0].test
    train, test = (data.store.load(each, data.centre, (8, 8)) for each in (rows, tested))
    phi = [
        np.asarray(simulation.server.method.features(BACKBONE.finish(BACKBONE.embed(x / 255), 0)), float)
        for x in (train, test)
    ]
    labels = data.catalogue.labels[rows]
    if method == "ncm":
        centroids = NearestCentroid().fit(phi[0], labels)
        assert (model.predict(test) == centroids.predict(phi[1])).all()
        cosine = simulate(colour_config(method, scenario, method__distance="cosine", **changes), data=garments())
        logits = cosine.model(play(cosine, cosine.rounds)).logits(test)[:, centroids.classes_]
        assert_agree(logits / np.linalg.norm(phi[1], axis=1)[:, None], cosine_similarity(phi[1], centroids.centroids_))
    else:
        expected = Ridge(3.0, fit_intercept=False).fit(phi[0], labels[:, None] == np.unique(labels)).predict(phi[1])
        assert_agree(model.logits(test)[:, np.unique(labels)], expected, 1e-3)


@pytest.mark.parametrize(("images", "width"), [(200, 30), (40, 90)])
def test_the_regulariser_minimises_generalised_cross_validation(images, width):
    labels = np.eye(4)[np.arange(images) % 4]
    features = labels @ RANDOM.normal(size=(4, width)) + 3 * RANDOM.normal(size=(images, width))
    eigenvalues, basis = np.linalg.eigh(features.T @ features)

    def criterion(regulariser):
        hat = features @ np.linalg.solve(features.T @ features + regulariser * np.eye(width), features.T)
        return np.square(labels - hat @ labels).sum() / (images - np.trace(hat)) ** 2

    best = min(np.logspace(-3, 3, 25) * eigenvalues.mean(), key=criterion)
    assert choose_regulariser(eigenvalues.clip(0), labels.T @ features @ basis, images) == pytest.approx(best)


def test_gram_matrices_are_never_stacked_over_clients(monkeypatch):
    simulation = simulate(colour_config("ridge", scenario__clients=9, runtime__client_chunk=9), data=colours())
    fetched = []
    monkeypatch.setattr(jax, "device_get", lambda tree, get=jax.device_get: fetched.append(tree) or get(tree))
    simulation.round(simulation.init())
    grams = [tree["gram"].value for tree in fetched if isinstance(tree, dict) and "gram" in tree]
    assert {gram.shape for gram in grams} == {(1, 1, 32, 32)}


@pytest.mark.parametrize(
    ("config", "method", "prompts", "label_tokens"),
    [
        ("imagenet_r", "powder", 3 * 10 * (8 + 2) * 768, 0),
        ("imagenet_r", "c2prompt", 3 * 10 * (8 + 2) * 768, 20 * 3 * 768),
        ("imagenet_r", "fed_l2p", 3 * 20 * (20 + 1) * 768, 0),
        ("imagenet_r", "fed_dual", (2 * 10 + 3 * 5 * (20 + 1)) * 768, 0),
        ("imagenet_r", "fed_coda", 5 * 10 * (8 + 2) * 768, 0),
        ("imagenet_r", "fed_cprompt", 5 * 10 * (8 + 2) * 768, 0),
        ("imagenet_r_fcil", "fed_l2p", 10 * (5 + 1) * 768, 0),
        ("imagenet_r", "linear", 0, 0),
    ],
)
def test_trained_parameters_at_the_papers_size(config, method, prompts, label_tokens):
    settings = resolve(c2.get_config(config, method))
    task = TaskOutline(None, list(range(20)), [], 0, 0, [0, 1], [[1] * 20] * 2, 1, 0)
    timeline = Timeline([""] * 200, [task], 2, 5, 3, 20)
    wide = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), vit_b16())
    counted = parameters_of(Server(Federated(settings, timeline, wide).method, timeline))
    assert counted == {
        "prompts": prompts,
        "head": 20 * 769,
        "label_tokens": label_tokens,
        "total": prompts + 20 * 769 + label_tokens,
    }


def vit_b16():
    """Only its shapes: the tiny network's, with each size replaced."""
    sizes = {8: 12, 32: 768, 64: 3072, 12: 768, 17: 5}
    shaped = jax.tree.map(lambda leaf: np.broadcast_to(np.float32(0), [sizes[size] for size in leaf.shape]), BACKBONE)
    return shaped.replace(architecture=random_architecture("random:vit_b16", 32))


def test_published_settings_follow_the_protocol():
    overlapping, incremental = (resolve(c2.get_config(name, "fed_l2p")) for name in ("imagenet_r", "imagenet_r_fcil"))
    assert (overlapping.train.learning_rate, overlapping.method.placement) == (0.005, "prefix")
    assert (incremental.train.learning_rate, incremental.method.placement) == (0.001, "tokens")
    assert (
        resolve({"method": {"name": "fed_l2p"}, "scenario": {"name": "class_incremental"}}).method == incremental.method
    )
