"""FedWeIT (Yoon et al., ICML 2021), on a prefix: a masked shared base, a sparse part of the task, and others' parts.

Task t has the prefix θ_t = B ⊙ σ(m_t) + A_t + Σ_u α_tu A_u, with u over the tasks that ended before it started.
As B moves on, an ended task's A makes up for it, at the cost λ₁‖A‖₁ + ½λ₂‖B ⊙ σ(m) + A − its last value‖².
That A has a closed form, so clients train only their current task's.
"""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, einsum, shares, take, where_rows
from c2prompt_jax.base.schema import NonNegative, Positive
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import (
    STATIC,
    Batch,
    Classifier,
    Clients,
    Federation,
    PerPhase,
    Predictor,
    Round,
    Rows,
    apply_head,
    pytree,
)
from c2prompt_jax.methods.parts.encoders import Encoder, Prefix
from c2prompt_jax.methods.parts.rehearsal import ExemplarCount, Past, PrefixSettings, Rehearsal, replay_logits
from c2prompt_jax.methods.parts.tuning import ModelLoss, State, Terms, finished
from c2prompt_jax.methods.recipe import Optimizer

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(PrefixSettings):
    name: str = "fedweit"
    exemplars: ExemplarCount = 500
    replay_weight: NonNegative = 1.0
    masks: bool = True
    sparsity_weight: NonNegative = 1e-3
    drift_weight: NonNegative = 100.0
    adam_epsilon: Positive = 1e-3


def masked(settings: Settings, base: Array, mask: Array) -> Array:
    """B ⊙ σ(m), for B [E, L, D] and m [..., E, D]."""
    return base * jnp.where(settings.masks, jax.nn.sigmoid(mask), 1)[..., None, :]


def pruned(settings: Settings, adaptive: Array) -> Array:
    return jnp.where(abs(adaptive) > settings.sparsity_weight, adaptive, 0)


def making_up_for(settings: Settings, shortfall: Array) -> Array:
    """The A with the least λ₁‖A‖₁ + ½λ₂‖A − shortfall‖²."""
    return jnp.sign(shortfall) * (abs(shortfall) - settings.sparsity_weight / settings.drift_weight).clip(0)


def transferred(attention: Array, sources: Array, knowledge: Array) -> Array:
    """Σ_u α_u A_u, for α [..., U, E], the `sources` [..., U] that count, and A [U, E, L, D]."""
    return einsum("...ue,ueld->...eld", attention * sources[..., None], knowledge)


@pytree
class DecomposedLoss(ModelLoss):
    """`own.extra` marks, among all tasks, the "sources" of the client's task and the client's "ended" ones."""

    knowledge: PyTree  # [T, E, L, D] each ended task's A, as it ended
    ended: PyTree  # Their "mask" [T, E, D], and the "last" value of B ⊙ σ(m) + A.
    settings: Settings = field(metadata=STATIC)

    def composed(self, params: PyTree, own: Past) -> PyTree:
        task = params["task"]
        prefix = masked(self.settings, params["encoder"], task["mask"]) + task["adaptive"]
        return params | {"encoder": prefix + transferred(task["attention"], own.extra["sources"], self.knowledge)}

    def logits(self, backbone: "Backbone", params: PyTree, own: Past, batch: Batch) -> Array:
        return super().logits(backbone, self.composed(params, own), own, batch)

    def terms(self, backbone: "Backbone", params: PyTree, own: Past, batch: Batch) -> tuple[Terms, None]:
        settings, model, replayed = self.settings, self.composed(params, own), own.exemplars.draw(batch)
        logits = apply_head(model["head"], self.features(backbone, model, batch))
        replay = losses.cross_entropy(
            replay_logits(self.encoder, backbone, model, replayed), replayed.real_labels, own.known
        )
        penalties = {"sparsity": settings.sparsity_weight * abs(params["task"]["adaptive"]).sum()}
        if settings.drift_weight:
            shortfall = self.ended["last"] - masked(settings, params["encoder"], self.ended["mask"])
            adaptive = jax.lax.stop_gradient(making_up_for(settings, shortfall))
            cost = settings.sparsity_weight * abs(adaptive) + settings.drift_weight / 2 * jnp.square(
                shortfall - adaptive
            )
            penalties["drift"] = jnp.sum(cost.sum((1, 2, 3)), where=own.extra["ended"])
        return {
            "cross_entropy": losses.cross_entropy(logits, batch.real_labels, own.known),
            "replay": jnp.where(replayed.mask, settings.replay_weight * replay, 0),
            **{name: jnp.full(len(logits), penalty) for name, penalty in penalties.items()},
        }, None


@pytree
class PerTaskPredictor(Predictor):
    """Without a task, each class is scored under the prefixes of the tasks that have it."""

    encoder: Encoder
    prefixes: Array  # [T, E, L, D]
    classifier: Classifier
    class_shares: Array  # [T, C] each task's part in a class's logit

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        def logits(prefix: Array, told: Array | None) -> Array:
            return self.classifier(self.encoder.features(backbone, prefix, hidden, query), told)

        def add_task(total: Array, of_task: tuple[Array, Array]) -> tuple[Array, None]:
            prefix, part = of_task
            return jax.lax.cond(part.any(), lambda: total + part * logits(prefix, None), lambda: total), None

        if task is not None:
            return logits(self.prefixes[task], task)
        nothing = jnp.zeros((len(query), self.class_shares.shape[1]))
        return jax.lax.scan(add_task, nothing, (self.prefixes, self.class_shares))[0]


class FedWeit(Rehearsal):
    Settings = Settings

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        # The port's large ε. With Adam's usual one, the earlier tasks are nearly forgotten.
        optimizer = replace(Optimizer.of(self.recipe.optimizer), epsilon=settings.adam_epsilon)
        self.recipe = self.recipe._replace(optimizer=optimizer)

    def build_encoder(self) -> Prefix:
        return Prefix(self.settings.blocks, self.settings.prompt_length)

    def init(self) -> State:
        state, tasks = super().init(), len(self.federation.task_classes)
        blocks, _, width = (shape := state["model"]["encoder"].shape)
        prefixes = jnp.zeros((tasks, *shape))
        parts = {
            "mask": jnp.zeros((tasks, blocks, width)),
            "adaptive": prefixes,
            "attention": jnp.zeros((tasks, tasks, blocks)),
        }
        marks = {"sources": jnp.zeros((tasks, tasks), bool), "held": jnp.zeros((self.federation.clients, tasks), bool)}
        return state | marks | {"tasks": parts, "knowledge": prefixes, "last": prefixes}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        tasks, parts = now.by_task(self.federation), state["tasks"]
        adaptive = where_rows(jnp.asarray(tasks.new), state["model"]["encoder"][None] / 3, parts["adaptive"])
        held = now.active[:, None] & (now.task_ids[:, None] == np.arange(len(tasks.new)))
        sources = state["sources"] | tasks.new[:, None] & finished(tasks)
        return state | {"tasks": parts | {"adaptive": adaptive}, "sources": sources, "held": state["held"] | held}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        ended = np.asarray(state["held"]) & finished(now.by_task(self.federation))
        marks = {"sources": np.asarray(state["sources"])[now.task_ids], "ended": ended}
        knowledge = PerPhase(Rows(state["knowledge"], marks["sources"]))
        of_ended = PerPhase(Rows({"mask": state["tasks"]["mask"], "last": state["last"]}, ended))
        loss = DecomposedLoss(self.encoder, knowledge, of_ended, self.settings)
        return state, self.rehearse(loss, state, now, clients, marks, {"task": take(state["tasks"], now.task_ids)})

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        state, settings = super().commit(state, now, uploads), self.settings
        parts = average_rows(state["tasks"], now.task_ids, uploads.prompts["task"], uploads.images)
        if settings.drift_weight:
            shortfall = state["last"] - masked(settings, state["model"]["encoder"], parts["mask"])
            ended = jnp.asarray(finished(now.by_task(self.federation)))
            parts["adaptive"] = where_rows(ended, making_up_for(settings, shortfall), parts["adaptive"])
        return state | {"tasks": parts}

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        tasks, parts = now.by_task(self.federation), state["tasks"]
        last = masked(self.settings, state["model"]["encoder"], parts["mask"]) + parts["adaptive"]
        ending = {"knowledge": pruned(self.settings, parts["adaptive"]), "last": last}
        stored = where_rows(jnp.asarray(tasks.ended & ~finished(tasks)), ending, {name: state[name] for name in ending})
        return super().end_phase(state, now, clients) | stored

    def predictor(self, state: State, now: Round) -> Predictor:
        settings, model, parts = self.settings, state["model"], state["tasks"]
        prefixes = masked(settings, model["encoder"], parts["mask"]) + pruned(settings, parts["adaptive"])
        prefixes += transferred(parts["attention"], state["sources"], state["knowledge"])
        class_shares = shares(jnp.asarray(self.classes_by_task().T & now.started_tasks, float)).T
        return PerTaskPredictor(
            self.encoder, prefixes, Classifier.of_classes(model["head"], self.federation), class_shares
        )


build = FedWeit
