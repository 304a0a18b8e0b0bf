"""MOS (Sun et al., AAAI 2025) under FedAvg: adapters for each task, among which a test image finds its own."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, einsum, shares, take, unit
from c2prompt_jax.base.schema import Count, Index, NonNegative, PartShare, Positive
from c2prompt_jax.methods import Batch, Clients, PerPhase, Predictor, Round, Rows, apply_head, pytree
from c2prompt_jax.methods.parts import gaussians
from c2prompt_jax.methods.parts.encoders import Adapters, Encoder, blocks_from
from c2prompt_jax.methods.parts.heads import Heads
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Terms, Tuning, TuningSettings, finished
from c2prompt_jax.methods.recipe import Optimizer

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_SEPARATION_TEMPERATURE, _MOST_PASSES = 0.8, 4


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "fed_mos"
    encoder_learning_rate: Positive | None = 0.05
    first_block: Index = 0
    rank: Count = 16
    adapter_scale: Positive = 0.1
    adapter_dropout: PartShare = 0.1
    adapter_momentum: PartShare = 0.1
    separation_weight: NonNegative = 0.1
    refit_epochs: Index = 30
    refit_samples: Count = 80
    refit_learning_rate: Positive = 0.005


@pytree
class MergingLoss(TaskLoss, gaussians.WithGaussians):
    """`own` is the mean of the earlier tasks' adapters, and the share of it that each step takes."""

    old_means: PyTree  # [C, D]
    old_classes: Array  # [C]
    separation_weight: float

    def further_terms(self, backbone: "Backbone", params: PyTree, features: Array, batch: Batch) -> Terms:
        """A feature must be more like itself than like the mean of any old class outside its task."""
        others = self.old_classes & ~jnp.isin(
            jnp.arange(len(self.old_classes)), jnp.where(batch.class_mask, batch.classes, -1)
        )
        margins = einsum("bd,cd->bc", features, self.old_means) - jnp.square(features).sum(1, keepdims=True)
        logits = jnp.pad(jnp.where(others, margins / _SEPARATION_TEMPERATURE, -1e30), ((0, 0), (1, 0)))
        return {"separation": self.separation_weight * jax.nn.logsumexp(logits, axis=1)}

    def after_step(self, params: PyTree, own: PyTree) -> PyTree:
        earlier, share = own
        return params | {
            "prompts": jax.tree.map(lambda new, old: new + share * (old - new), params["prompts"], earlier)
        }


@pytree
class RetrievingPredictor(Predictor):
    encoder: Encoder
    adapters: PyTree  # [T, ...]
    head: Heads
    prototypes: Array  # [T, Y, D] unit means of the frozen features
    classes: Array  # [T, Y]
    in_use: Array  # [T, Y] of the started tasks

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        """The logarithm of the sum of two softmaxes: the adapted model's, and that of the frozen prototypes."""
        cosines = jnp.where(self.in_use, einsum("bd,tyd->bty", unit(query), self.prototypes), -1e30)
        if task is None:
            by_class = jnp.full((len(query), len(self.head["bias"])), -1e30).at[:, self.classes].max(cosines)
            logits = self._self_refined(backbone, hidden, cosines, by_class > -1e30)
        else:
            by_class = cosines[:, task]
            logits = self._logits(backbone, hidden, task)[:, self.classes[task]]
        sharpened = by_class * self.in_use.any(1).sum()  # By the number of started tasks.
        return jnp.logaddexp(
            jax.nn.log_softmax(jnp.where(by_class > -1e30, logits, -1e30)), jax.nn.log_softmax(sharpened)
        )

    def _logits(self, backbone: "Backbone", hidden: Array, task: Array) -> Array:
        return apply_head(self.head, self.encoder.features(backbone, take(self.adapters, task), hidden, None))

    def _self_refined(self, backbone: "Backbone", hidden: Array, cosines: Array, seen: Array) -> Array:
        """An image starts with the adapters of its nearest prototype, and moves to those of the class they give."""

        def another_pass(carry: PyTree) -> PyTree:
            passes, _, tasks, _ = carry
            logits = jax.vmap(lambda tokens, task: self._logits(backbone, tokens[None], task)[0])(hidden, tasks)
            has_guess = self.classes == jnp.where(seen, logits, -jnp.inf).argmax(1)[:, None, None]
            return passes + 1, tasks, jnp.where(has_guess, cosines, -jnp.inf).max(2).argmax(1), logits

        def unsettled(carry: PyTree) -> Array:
            passes, before, after, _ = carry
            return jnp.asarray((passes < _MOST_PASSES) & (before != after).any())

        nearest = cosines.max(2).argmax(1)
        start = 0, nearest - 1, nearest, jnp.zeros(seen.shape)
        return jnp.asarray(jax.lax.while_loop(unsettled, another_pass, start)[3])


def _frozen_sums(backbone: "Backbone", own: None, batch: Batch) -> Array:
    return gaussians.sums_by_class(batch.query, batch)["sums"]


class FedMos(Tuning):
    Settings = Settings
    config_defaults: ClassVar = {
        **{"train.optimizer": "sgd", "train.learning_rate": 0.005, "train.momentum": 0.9},
        **{"train.weight_decay": 0.005, "train.schedule": "cosine"},
    }

    def build_encoder(self) -> Adapters:
        settings, blocks = self.settings, blocks_from(self.settings.first_block, self.federation)
        return Adapters(blocks, settings.rank, settings.adapter_scale, settings.adapter_dropout)

    def init(self) -> State:
        federation, model = self.federation, super().init()["model"]
        adapters = jax.tree.map(lambda leaf: leaf[None].repeat(len(federation.task_classes), 0), model["encoder"])
        sums = jnp.zeros((*federation.task_classes.shape, federation.width))
        return {
            "adapters": adapters,
            "head": model["head"],
            "frozen_sums": sums,
            "gaussians": gaussians.no_gaussians(federation),
        }

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        """A new task starts from the adapters of the latest."""
        tasks = now.by_task(self.federation)
        sources = np.arange(len(tasks.new))
        if (earlier := np.flatnonzero(tasks.started & ~tasks.new)).size:
            sources[tasks.new] = earlier[-1]
        sums = clients.sum("prototypes", _frozen_sums, who=now.joining, augment=False)
        return state | {
            "adapters": take(state["adapters"], sources),
            "frozen_sums": jnp.asarray(state["frozen_sums"]).at[now.task_ids].add(sums),
        }

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        federation, settings, stored = self.federation, self.settings, state["gaussians"]
        images = stored.images * finished(now)[:, None]
        sums = {"images": images, "sums": stored.mean * images[..., None]}
        means, counts = gaussians.pooled_means(
            sums, federation.task_classes[federation.holding_tasks], federation.class_count
        )
        loss = MergingLoss(
            self.encoder, PerPhase(Rows(means, np.asarray(counts > 0))), counts > 0, settings.separation_weight
        )
        is_earlier = now.started_tasks & (federation.task_phases < federation.task_phases[now.task_ids, None])
        earlier = jax.tree.map(lambda leaf: einsum("kt,t...->k...", shares(is_earlier * 1.0), leaf), state["adapters"])
        own = earlier, settings.adapter_momentum * is_earlier.any(1).astype(np.float32)
        adapters = take(state["adapters"], now.task_ids)
        return state, self.train_encoders(loss, adapters, state["head"], now, clients, own=own, summarise=True)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        assert uploads.statistics is not None
        return state | {
            "adapters": average_rows(state["adapters"], now.task_ids, uploads.prompts, uploads.images),
            "head": self.store_task_rows(state["head"], now, uploads),
            "gaussians": gaussians.store_gaussians(state["gaussians"], now, uploads.statistics, uploads.active),
        }

    def before_testing(self, state: State, now: Round, clients: Clients) -> State:
        settings, optimizer = self.settings, Optimizer("sgd", weight_decay=5e-4, momentum=0.9, schedule="cosine")
        refit = gaussians.Refit(optimizer, settings.refit_learning_rate, settings.refit_epochs, settings.refit_samples)
        return state | {"head": refit(state["head"], state["gaussians"], now.started, self.federation, now)}

    def predictor(self, state: State, now: Round) -> Predictor:
        classes, in_use = self.federation.task_classes, self.federation.class_mask & now.started_tasks[:, None]
        tables = unit(state["frozen_sums"]), jnp.asarray(classes), jnp.asarray(in_use)
        return RetrievingPredictor(self.encoder, state["adapters"], state["head"], *tables)


build = FedMos
