"""The engine computes what a plain loop over clients would, however it is asked to execute."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import c2prompt_jax as c2
from c2prompt_jax.backends.vmap import job, steps
from c2prompt_jax.backends.vmap.batches import draw_schedule
from c2prompt_jax.backends.vmap.mesh import over_clients
from c2prompt_jax.base.arrays import count_values, named_leaves, pytree
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.methods.objective import Objective
from c2prompt_jax.methods.recipe import Recipe
from tests.toys import (
    assert_agree,
    assert_updates_agree,
    clients_of,
    difference,
    play,
    play_for_updates,
    simulate,
    toy_config,
)


def uneven_data():
    """Classes of unlike sizes, so that the clients differ in their numbers of steps."""
    random, labels = np.random.default_rng(0), np.repeat(np.arange(7), [10, 20, 30, 50, 80, 120, 170])
    return c2.Arrays(
        (random.integers(0, 100, (len(labels), 12, 12, 3)) + 20 * labels[:, None, None, None]).astype(np.uint8), labels
    )


def images_of(simulation, client):
    held, (store, _, form, shape) = simulation.device_cache.held[client], simulation.experiment.data.training_images
    return store.load(held.rows, form, shape) / np.float32(255), held


def test_a_vmapped_round_agrees_with_a_plain_loop():
    """The loop follows the method's description: whole passes, the whole pool mixed, no padding and no sharing."""
    sgd = {"train__optimizer": "sgd", "train__learning_rate": 0.05, "train__augment": "flip", "train__epochs": 5}
    simulation = simulate(toy_config(**sgd, runtime__client_chunk=2, runtime__micro_batch=4), data=uneven_data())
    played = play(simulation, 1)
    state, now = played.method, simulation.timeline.round(1)
    _, uploads = simulation.server.method.train(state, now, clients_of(simulation, played))
    backbone, sizes = simulation.frozen.backbone, [len(held.rows) for held in simulation.device_cache.held.values()]
    assert len({-(-size // 11) for size in sizes}) > 1

    def model(params, task, pixels, tokens):
        mixed = {
            name: jnp.tensordot(state.relations, state.pool[name].at[task].set(params["prompts"][name]), 1)[:3]
            for name in "KAP"
        }
        attended = backbone.finish(backbone.embed(pixels), 0)[:, None, None, None] * mixed["A"]
        alpha = optax.cosine_similarity(attended, mixed["K"][None])
        prompts = jnp.einsum("bten,tenld->ebld", alpha, mixed["P"]) / 3
        features = backbone.finish(
            jnp.concatenate([backbone.embed(pixels), tokens], 1), 0, {5: prompts[0], 6: prompts[1]}
        )
        return features @ params["head"]["weight"].T + params["head"]["bias"], alpha[:, task]

    @jax.jit
    def example_gradient(params, start, task, pixels, tokens, label, mean_weight, distillation_weight):
        def loss(params):
            (logits, alpha), (teacher, _) = (model(p, task, pixels[None], tokens[None]) for p in (params, start))
            student, taught = (
                jax.nn.log_softmax(jnp.delete(z[0], label, assume_unique_indices=True) / 3) for z in (logits, teacher)
            )
            divergence = 9 * (jnp.exp(taught) * (taught - student)).sum()
            return distillation_weight * divergence - mean_weight * jax.nn.log_softmax(logits[0])[label], alpha[0]

        return jax.grad(loss, has_aux=True)(params)

    with_tokens = random_for(0, "training with tokens", 1).uniform(size=100) < 0.5
    for client in range(3):
        pixels, held = images_of(simulation, client)
        params = start = jax.tree.map(
            lambda leaf, row=client: np.asarray(leaf[row]), {"prompts": state.pool, "head": state.heads}
        )
        schedule = draw_schedule((0, "training", 1, client), held.shapes, simulation.federation.train, 11, 5)
        histogram = np.zeros(uploads.histograms.shape[1:])
        for step, (positions, flips, *_) in enumerate(zip(*schedule, strict=True)):
            positions = positions[positions >= 0]
            weights = np.exp(1 - np.asarray(state.self_relation)[client, held.labels[positions]])
            current = params
            for position, flip, weight in zip(positions, flips, weights / weights.sum(), strict=False):
                label, image = held.labels[position], pixels[position, :, ::-1] if flip else pixels[position]
                tokens = played.clients["compensation"][client, label, : 3 * with_tokens[step]]
                gradient, alpha = example_gradient(
                    current, start, client, image, tokens, label, 1 / len(positions), weight
                )
                params = jax.tree.map(lambda value, slope: value - 0.05 * np.asarray(slope), params, gradient)
                histogram[..., simulation.timeline.task_classes[client, label]] += alpha / 5
        found = jax.tree.map(lambda leaf, row=client: leaf[row], {"prompts": uploads.prompts, "head": uploads.heads})
        assert_updates_agree(difference(found, start), difference(params, start), 2e-4)
        assert_agree(uploads.histograms[client], histogram)


@pytree
class Regression(Objective):
    def terms(self, backbone, params, own, batch):
        return {"error": jnp.square(batch.pixels.mean((1, 2)) @ params - batch.labels)}, batch.mask.sum()


def test_padded_steps_leave_adam_alone():
    simulation = simulate(toy_config("powder", runtime__client_chunk=3, runtime__keep_gb=0), data=uneven_data())
    clients = clients_of(simulation, simulation.init())
    trained = clients.minimise("fit", Regression(), np.zeros((3, 3), np.float32), Recipe("adam", 0.1, 9))
    for client in range(3):
        pixels, held = images_of(simulation, client)
        params, mean, square = np.zeros((3, 3))
        for step, positions in enumerate(
            draw_schedule((0, "fit", 0, client), held.shapes, simulation.federation.train, 11, 9).positions, 1
        ):
            inputs, labels = pixels[positions[positions >= 0]].mean((1, 2)), held.labels[positions[positions >= 0]]
            gradient = 2 * (inputs @ params - labels) @ inputs / len(labels)
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            params = params - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        assert_agree(trained.params[client], params)
        assert trained.tally[client] == 9 * len(pixels)


@pytest.mark.slow
def test_kept_views_and_chunks_change_nothing():
    shared = {"train__optimizer": "sgd", "train__learning_rate": 0.05, "train__augment": "flip", "train__epochs": 5}
    kept = simulate(toy_config(**shared, runtime__client_chunk=2, runtime__micro_batch=4), data=uneven_data())
    streamed = simulate(toy_config(**shared, runtime__client_chunk=3, runtime__keep_gb=0), data=uneven_data())
    assert (len(kept.execution.kept), len(streamed.execution.kept)) == (4, 0)
    states, updates = zip(*(play_for_updates(simulation, 3) for simulation in (kept, streamed)), strict=True)
    # Compensation tokens are trained by Adam, which amplifies rounding.
    assert_updates_agree(*updates, 1e-3)
    assert_agree(*((state.method.pool, state.method.heads, state.method.relations) for state in states), 1e-3)
    assert_agree(*(state.method.class_moments for state in states))


@pytest.mark.slow
def test_nothing_compiles_after_the_second_phase(caplog):
    simulation = simulate(toy_config(scenario__phases=4))
    state, compiled = simulation.init(), []
    for _ in range(4):
        caplog.clear()
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            state = simulation.round(simulation.round(state)[0])[0]
            simulation.evaluate(state)
        compiled.append([record.message[:80] for record in caplog.records if record.message.startswith("Compiling")])
    assert compiled[0]
    assert compiled[2:] == [[], []]


def weights_in(tree, simulation):
    """The names of the backbone's matrices whose values `tree` holds, in whatever shape."""
    values = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])
    blocks = named_leaves(simulation.experiment.weights.backbone.blocks)
    by_block = {
        f"{name} {index}": row for name, leaf in blocks.items() if leaf.ndim == 3 for index, row in enumerate(leaf)
    }
    return [name for name, matrix in by_block.items() if np.isin(matrix, values).mean() > 0.5]


@pytest.mark.slow
def test_weights_are_in_no_trained_state_memory_or_checkpoint(tmp_path):
    config, rule = toy_config(scenario__phases=2, runtime__record_uploads=True), c2.aggregation.fedadam()
    simulation = simulate(config, rule)
    state = play(simulation, 3)
    assert len(weights_in(simulation.frozen, simulation)) == 8 * 6
    for part in state.method, state.rule, state.clients:
        assert weights_in(part, simulation) == []

    c2.run(config, tmp_path, rule)
    items = [file.parent for file in tmp_path.rglob("_METADATA")]
    assert {item.name for item in items} == {"state", "memory", "clients"}
    with ocp.StandardCheckpointer() as reader:
        assert weights_in([reader.restore(item) for item in items], simulation) == []


def test_weights_are_neither_in_the_optimiser_nor_on_the_client_axis(monkeypatch):
    simulation, calls = simulate(toy_config(runtime__client_chunk=3)), []
    monkeypatch.setattr(job, "over_clients", lambda *arguments: calls.append(arguments) or over_clients(*arguments))
    uploads = simulation.round(simulation.init())[1].uploads
    *_, training = (arguments for arguments in calls if arguments[0] is steps.descend)
    client, carry, _ = training[-1]
    trained = over_clients(*training)[0]
    assert weights_in((client, carry, trained), simulation) == []
    # Adam has two moments of each trained value, and a count for each client.
    assert count_values(trained[1]) == 2 * count_values((uploads.prompts, uploads.heads)) + 3

    shapes = set(re.findall(r"tensor<([\dx]+)xf32>", over_clients.lower(*training).as_text()))
    of_the_mlp = {shape for shape in shapes if re.search(r"(^|x)(32x64|64x32)$", shape)}
    assert of_the_mlp and "1x3x4x32" in shapes  # A head, on the axes [row, lane].
    assert {shape for shape in of_the_mlp if re.search(r"(^|x)1x3x", shape)} == set()


def test_a_non_finite_loss_names_its_source():
    with pytest.raises(c2.C2PromptError, match=r"loss of client \d is not finite, during training in round 0"):
        c2.run(toy_config(train__learning_rate=1e38))
