"""Fixed crops, the test view's query, patch dropout, and other ways in which a run does less work."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax.backbone.random import random_architecture
from c2prompt_jax.backends.vmap.inputs import drop_patches
from c2prompt_jax.inference.trained import TrainedModel
from c2prompt_jax.methods import Batch, Objective, Recipe, pytree
from c2prompt_jax.runner.costs import estimate_costs
from tests.colours import colour_config, colours
from tests.toys import assert_agree, assert_updates_agree, clients_of, play, play_for_updates, simulate, toy_config

CROPS = {"train__augment": "crop", "train__crop_area": (0.2, 0.8)}
ALL_THREE = CROPS | {"train__fixed_crops": 3, "train__query_view": "test", "train__patch_dropout": 0.4}


def noise():
    """Images that are wider than high, so that the central square is not the whole."""
    labels = np.repeat(np.arange(7), 40)
    return c2.Arrays(np.random.default_rng(0).integers(0, 256, (len(labels), 12, 20, 3), np.uint8), labels)


def what_is_seen(backbone, own, batch):
    hidden = backbone.encode(batch.pixels, 5)
    return {
        "pixels": batch.pixels,
        "given": (batch.hidden, batch.query),
        "computed": (hidden, backbone.finish(hidden, 5)),
    }


def passes(simulation, count, **options):
    """What client 0 sees in so many passes, each with draws of its own."""
    clients = clients_of(simulation, simulation.init())
    found = [clients.map(f"pass {number}", what_is_seen, **options) for number in range(count)]
    return [jax.tree.map(lambda leaf, each=each: leaf[0, np.asarray(each.mask[0])], each.values) for each in found]


def test_an_image_has_just_its_fixed_crops_and_what_is_kept_belongs_to_each():
    data = noise()
    simulation = simulate(toy_config("powder", **CROPS, train__fixed_crops=3), data=data)
    assert simulation.execution.kept["hidden"].shape[0] == simulation.execution.kept["query"].shape[0] == 3
    seen = passes(simulation, 25)
    for one in seen:
        assert_agree(one["given"], one["computed"])
    by_image = np.stack([one["pixels"] for one in seen], axis=1)
    assert {len(np.unique(views, axis=0)) for views in by_image} == {3}

    plain, rows = passes(simulation, 1, augment=False)[0], simulation.device_cache.held[0].rows
    assert_agree(plain["pixels"], data.images[rows, :, 4:16] / 255)
    assert_agree(plain["given"], plain["computed"])
    assert all(
        (views == central).all((1, 2, 3)).any() for views, central in zip(by_image, plain["pixels"], strict=True)
    )


@pytest.mark.parametrize("fields", [CROPS, {"train__augment": "flip", "runtime__keep_gb": 0}])
def test_the_query_can_be_the_test_views_whatever_is_trained_on(fields):
    data = noise()
    simulation = simulate(toy_config("powder", **fields, train__query_view="test"), data=data)
    seen, backbone = passes(simulation, 1)[0], simulation.frozen.backbone
    images = map(Image.fromarray, data.images[simulation.device_cache.held[0].rows])
    stretched = np.stack([image.resize((12, 12), Image.Resampling.BILINEAR) for image in images]) / np.float32(255)
    assert_agree(seen["given"][1], jax.jit(lambda net: net.finish(net.embed(stretched), 0))(backbone))
    assert_agree(seen["given"][0], seen["computed"][0])
    assert np.abs(seen["given"][1] - seen["computed"][1]).max() > 0.01


@pytest.mark.parametrize(("share", "remaining"), [(0.4, 10), (0.99, 1)])
def test_patch_dropout_leaves_other_tokens_and_draws_patches_evenly(share, remaining):
    shape, images = replace(random_architecture("random:tiny", 12), registers=2), 2000
    assert shape.tokens == 3 + 16
    numbered = np.broadcast_to(np.arange(shape.tokens + 4.0)[:, None], (images, shape.tokens + 4, 7))
    batch = Batch(None, numbered, None, None, None, None, keys=jax.random.split(jax.random.key(0), images))
    left = np.asarray(drop_patches(batch, shape, share).hidden[..., 0], int)
    assert (left[:, :3] == [0, 1, 2]).all()
    assert (left[:, -4:] == [19, 20, 21, 22]).all()
    assert {len(set(row)) for row in left.tolist()} == {3 + remaining + 4} == {left.shape[1]}
    assert np.abs(np.bincount(left[:, 3:-4].ravel())[3:] / images - remaining / 16).max() < 0.05


@pytree
class CountingTokens(Objective):
    def teach(self, backbone, start, own, batch):
        return jnp.full(len(batch.mask), float(batch.hidden.shape[1]))

    def terms(self, backbone, params, own, batch):
        counts = {"student": batch.hidden.shape[1], "teacher": batch.targets}
        return {"error": params * batch.hidden.mean((1, 2))}, jax.tree.map(lambda n: (n * batch.mask).sum(), counts)


@pytest.mark.parametrize(("purpose", "student"), [("training", 1 + 10), ("compensation", 1 + 16)])
def test_only_the_student_of_local_training_loses_patches(purpose, student):
    simulation = simulate(toy_config("powder", train__patch_dropout=0.4), data=noise())
    clients = clients_of(simulation, simulation.init())
    tally = clients.minimise(purpose, CountingTokens(), np.zeros(3, np.float32), Recipe("sgd", 0.1, 1)).tally
    images = simulation.timeline.round(0).class_counts.sum(1)
    assert_agree(tally, {"student": student * images, "teacher": (1 + 16) * images})


@pytest.mark.slow
def test_keeping_and_chunks_change_nothing_under_these_settings():
    shared = ALL_THREE | {"train__optimizer": "sgd", "train__learning_rate": 0.05, "train__epochs": 7}
    kept = simulate(toy_config(**shared, runtime__client_chunk=2, runtime__micro_batch=4), data=noise())
    streamed = simulate(toy_config(**shared, runtime__client_chunk=3, runtime__keep_gb=0), data=noise())
    assert (len(kept.execution.kept), list(streamed.execution.kept)) == (4, ["query"])
    assert kept.execution.keeps_targets(7, with_variant=True)
    assert_updates_agree(*(play_for_updates(simulation, 2)[1] for simulation in (kept, streamed)))


@pytest.mark.slow
def test_each_setting_lowers_the_dry_runs_count():
    def flops(**fields):
        config = toy_config("powder", **CROPS, **fields, train__epochs=10, scenario__phases=1)
        return sum(estimate_costs(simulate(config, data=noise())).flops.values())

    exact = flops()
    for name in ALL_THREE.keys() - CROPS.keys():
        assert flops(**{name: ALL_THREE[name]}) < 0.95 * exact, name


def test_a_head_on_queries_is_tested_in_batches_that_need_no_room_for_the_backbone(monkeypatch):
    simulation, sizes = simulate(colour_config("ncm", runtime__memory_gb=1e-4), data=colours()), []
    state, logits = play(simulation, 1), TrainedModel.logits
    monkeypatch.setattr(TrainedModel, "logits", lambda *given: sizes.append(len(given[3])) or logits(*given))
    simulation.evaluate(state)
    assert sizes == [simulation.timeline.tasks[0].test_images]
    assert simulation.execution.test_batch < sizes[0]
