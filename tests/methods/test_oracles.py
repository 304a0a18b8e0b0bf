"""Against numbers that Powder's own code computed."""

import json
from dataclasses import replace
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.backends.memory import WithMemory
from c2prompt_jax.backends.vmap import inputs, steps
from c2prompt_jax.config import resolve
from c2prompt_jax.equations import prompts, relations
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.methods import Clients, Federation
from c2prompt_jax.methods.objective import Batch, mean_weights
from c2prompt_jax.methods.parts.prompts import related_slots
from c2prompt_jax.methods.parts.prompts.slots import ClientView, SlotObjective, prompted_features
from c2prompt_jax.methods.prompting import powder
from c2prompt_jax.methods.recipe import Optimizer
from c2prompt_jax.methods.requests import Reply
from c2prompt_jax.scenarios.timeline import TaskOutline, Timeline
from tests.toys import ROOT, assert_agree


def load(path):
    with np.load(path) as arrays:
        return {
            name: array.astype(np.float32) if array.dtype == np.float16 else array for name, array in arrays.items()
        }


def test_training_step(assets, pretrained):
    oracle = load(assets / "reference/powder_step.npz")
    backbone = pretrained("google/vit-base-patch16-224", 224, epsilon=1e-6, pixel_mean=(0, 0, 0), pixel_std=(1, 1, 1))
    task, blocks = int(oracle["current"]), tuple(oracle["blocks"].tolist())
    student = {
        "prompts": {name: oracle[name][task] for name in "KAP"},
        "head": {p: oracle[f"head_{p}"] for p in ("weight", "bias")},
    }
    teacher = {
        "prompts": {name: oracle[f"teacher_{name}"] for name in "KAP"},
        "head": {part: oracle[f"teacher_head_{part}"] for part in ("weight", "bias")},
    }
    pool_at_start = {name: jnp.asarray(oracle[name]).at[task].set(teacher["prompts"][name]) for name in "KAP"}
    mixture = jax.tree.map(
        lambda leaf: leaf[0], prompts.select_mixtures(oracle["R"], np.array([task]), np.ones(5, bool), 3, 3)
    )
    own = ClientView(mixture, teacher["prompts"], jnp.asarray(oracle["Q"][20 * task : 20 * task + 20].max(1)))
    objective = SlotObjective(
        prompts.mix_slots(oracle["R"], pool_at_start), jnp.float32(1), blocks, float(oracle["temperature"])
    )
    images = oracle["images"].repeat(7, axis=1).repeat(7, axis=2)
    feed = inputs.Feed(np.arange(4), np.arange(4), oracle["labels"], np.ones(4, bool), None, None, None)

    @jax.jit
    def compute(frozen, objective, client, feed):
        tables = {"images": jnp.asarray(images)}
        weights = {"mean": mean_weights(feed.mask), **objective.weights(client.own, feed.labels, feed.mask)}
        descent = steps.Descent(objective, 0.0, (0.0, 1.0), None, Optimizer.of("sgd"))
        gradients, (losses, _) = steps.gradient(frozen, tables, descent, client, student, feed, weights, False)
        batch = inputs.observe(frozen, tables, client, feed)
        logits, alpha = objective.forward(frozen.backbone, student, client.own, batch)
        teacher_prompts, teacher_alpha = prompts.compose(
            batch.query, prompts.selected_slots(objective.mixed_pool, mixture), mixture.weight
        )
        return {
            "query": batch.query,
            "alpha": alpha,
            "logits": logits,
            "teacher_alpha": teacher_alpha,
            "teacher_features": prompted_features(frozen.backbone, blocks, batch.hidden, teacher_prompts),
            "teacher_logits": objective.teach(frozen.backbone, client.start, client.own, batch),
            "example_weights": weights["distillation"],
            "loss_ce": losses["cross_entropy"],
            "loss_kd": losses["distillation"],
            "loss": sum(losses.values()),
            **{f"grad_{name}": gradient for name, gradient in gradients["prompts"].items()},
            **{f"grad_head_{name}": gradient for name, gradient in gradients["head"].items()},
        }

    client = inputs.Client(np.ones(20, bool), np.arange(20), np.zeros(2, np.uint32), 1, own, teacher)
    found = compute(Frozen(backbone, blocks[0]), objective, client, feed)
    assert mixture.selected.tolist() == oracle["selected"].tolist()
    assert_agree(found, {name: oracle[name] for name in found})


class GivenQueries:
    """A backend that sums over given queries [task, class, example, width], so that no backbone is needed."""

    def __init__(self, queries):
        self.queries = queries

    def answer(self, request):
        def of_task(queries):
            labels = np.repeat(np.arange(6), 3)
            batch = Batch(None, None, queries.reshape(18, -1), labels, np.ones(18, bool), np.ones(6, bool))
            return request.function(None, None, batch)

        asked = zip(request.now.task_ids, request.who, strict=True)
        return Reply(np.stack([of_task(self.queries[task]) * takes_part for task, takes_part in asked]), request.who)


def test_relations_through_five_phases(assets, monkeypatch):
    oracle = load(assets / "reference/powder_relations.npz")
    tasks = [
        TaskOutline(None, list(range(6)), [], int(first), int(last), [int(task) % 5], [[3] * 6], 1, 0)
        for task, first, last in zip(oracle["task_ids"], oracle["first_phase"], oracle["last_phase"], strict=True)
    ]
    timeline = Timeline(list("abcdef"), tasks, 5, 5, 1, 6)
    federation = Federation.of(timeline, resolve({}), SimpleNamespace(architecture=SimpleNamespace(width=32, depth=12)))
    method = powder.build(powder.Settings(), federation)
    monkeypatch.setattr(related_slots, "with_new_slots", lambda pool, federation, now: pool)

    state = method.init()
    for phase in range(5):
        now, backend = timeline.round(phase), WithMemory(GivenQueries(oracle["queries"][phase]), {})
        state = replace(state, pool=state.pool | {name: jnp.asarray(oracle[name][phase]) for name in "KA"})
        if phase:
            before = timeline.round(phase - 1)
            state = method.end_phase(state, before, Clients(backend, federation, before))
        state = method.start_phase(state, now, Clients(backend, federation, now))

        weights, columns = relations.class_relations(state.signatures, state.covered, np.arange(13), 30.0, 3)
        dense = np.zeros((78, 78))
        np.put_along_axis(dense, np.asarray(columns).reshape(78, 3), np.asarray(weights).reshape(78, 3), axis=1)
        assert (state.covered == oracle["signature_mask"][phase]).all()
        assert_agree(state.trained_relations * now.started[:, None], oracle["R_signature"][phase])
        assert_agree(state.signatures, oracle["class_signatures"][phase])
        assert_agree([state.relations, dense], [oracle["R"][phase], oracle["Q"][phase]])
        assert_agree(state.self_relation, oracle["Q"][phase].max(1).reshape(13, 6)[now.task_ids])

        slots, heads = (
            jax.tree.map(lambda leaf, now=now: leaf[now.task_ids], tree) for tree in (state.pool, state.heads)
        )
        state = method.commit(
            state,
            now,
            c2.aggregation.Uploads(slots, slots, None, now.class_counts, now.active, now.task_ids, phase, heads),
        )


def test_published_metrics():
    oracle = json.loads((ROOT / "tests/samples/powder_metrics.json").read_text())
    found = c2.metrics.summarize(
        oracle["accuracy"], oracle["first_phase"], oracle["last_phase"], oracle["reference"], "published"
    )
    assert {name: found[name.lower()] for name in oracle["metrics"]} == pytest.approx(oracle["metrics"], abs=1e-9)
