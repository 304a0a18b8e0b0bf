"""KD3A (Feng et al., ICML 2021): a client without labels learns from the votes of the others' models.

Each of those sources is then weighed by what it added to the votes.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.averaging import weighted_mean
from c2prompt_jax.base.arrays import Array, PyTree, einsum, flatten_from, put_rows, shares, take, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import PartShare, Probability
from c2prompt_jax.methods import Batch, Clients, Round, Rows, apply_head, for_each_client, pytree, uploads_of
from c2prompt_jax.methods.parts.adapting import AdaptingSettings, DomainAdapting
from c2prompt_jax.methods.parts.heads import Heads
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State, TaskLoss, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_MOST_SOURCES = 10  # Shapley values take every subset of them.


@dataclass(frozen=True)
class Settings(AdaptingSettings):
    name: str = "kd3a"
    gate: tuple[Probability, Probability] = (0.8, 0.95)
    weight_momentum: PartShare = 0.9
    mixup: bool = True


def subsets_of(count: int) -> np.ndarray:
    """[2^count, count], where row s has the bits of s."""
    return np.asarray(np.arange(2**count)[:, None] >> np.arange(count) & 1)


def shapley_values(quality: np.ndarray) -> np.ndarray:
    """Of each source, from the quality [2^M] of every subset."""
    count = round(math.log2(len(quality)))
    subsets, values = subsets_of(count), np.zeros(count)
    chances = np.array([1 / (count * math.comb(count - 1, size)) for size in range(count)])
    for source in range(count):
        without = np.flatnonzero(subsets[:, source] == 0)
        values[source] = chances[subsets[without].sum(1)] @ (quality[without + 2**source] - quality[without])
    return values


@pytree
class VotedLoss(ModelLoss):
    sources: PyTree  # Their models, [M, ...].
    source_classes: Array  # [M, C] the classes that each may vote for
    gate: float
    mixup: bool

    def teach(self, backbone: "Backbone", start: Model, own: None, batch: Batch) -> Array:
        """[B, M, C]: a source votes for its likeliest class with that probability, if it is past the gate."""

        def votes(source: tuple[Model, Array]) -> Array:
            model, classes = source
            logits = apply_head(model["head"], self.encoder.of_batch(backbone, model["encoder"], batch))
            probabilities = jax.nn.softmax(logits, where=classes)
            return jax.nn.one_hot(probabilities.argmax(1), len(classes)) * probabilities * (probabilities > self.gate)

        return jnp.asarray(jax.lax.map(votes, (self.sources, self.source_classes))).swapaxes(0, 1)

    def terms(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> tuple[Terms, PyTree]:
        assert batch.targets is not None
        totals = batch.targets.sum(1)
        has_votes = totals.any(1) & batch.mask
        labels = jax.nn.one_hot(totals.argmax(1), totals.shape[1]) * has_votes[:, None]
        hidden, query, labels = self._mixed((batch.hidden, batch.query, labels), batch)
        features = self.encoder.in_training(backbone, params["encoder"], batch._replace(hidden=hidden, query=query))
        logits = jnp.where(self.source_classes.any(0), apply_head(params["head"], features), -1e30)
        winning = einsum("sm,bmc->bsc", subsets_of(len(self.source_classes)) * 1.0, batch.targets).max(2)
        tally = {
            "quality": einsum("b,bs->s", batch.mask * 1.0, winning),
            "voted": has_votes.sum(),
            "images": batch.mask.sum(),
        }
        return {"cross_entropy": -(labels * jax.nn.log_softmax(logits)).sum(1)}, tally

    def _mixed(self, columns: tuple[Array, ...], batch: Batch) -> list[Array]:
        """Mixup of neighbours in the batch, so that any even micro-batch gives the same pairs."""
        own = jnp.arange(len(batch.mask))
        partners = jnp.minimum(own ^ 1, len(own) - 1)
        partners = jnp.where(batch.mask[partners] & self.mixup, partners, own)
        share = jax.vmap(lambda key: jax.random.beta(key, 2, 2))(batch.keys)
        return [column[partners] + jax.vmap(jnp.multiply)(share, column - column[partners]) for column in columns]


class Kd3a(DomainAdapting):
    Settings = Settings

    def init(self) -> State:
        if self.federation.clients > _MOST_SOURCES + 1:
            raise C2PromptError(
                f"kd3a weighs every subset of its clients, so it takes at most {_MOST_SOURCES + 1}, and this run has "
                f"{self.federation.clients}. Use fewer, or fade."
            )
        return self._restarted(super().init()["model"])

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        return self._restarted(super().start_phase(state, now, clients)["model"])

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        if not now.unlabelled.any():
            return super().train(state, now, clients)
        encoders, classes = for_each_client(self.federation, state["model"]["encoder"]), self._classes(now)
        params = {"prompts": encoders, "head": jax.vmap(take)(state["heads"], classes)}
        trained = clients.minimise("training", TaskLoss(self.encoder), params, self.recipe)
        uploads = uploads_of(trained, encoders, self.federation, now)
        usable = jnp.isfinite(flatten_from(1, trained.params)).all(1) & clients.answered
        sources = where_rows(
            usable,
            {"encoder": uploads.prompts, "head": self._with_rows(state["heads"], now, uploads)},
            {"encoder": encoders, "head": state["heads"]},
        )
        mean_head = self.store_task_rows(state["model"]["head"], now, uploads._replace(active=usable))
        start = for_each_client(self.federation, state["model"] | {"head": mean_head})
        loss = self._voted_loss(sources, np.asarray(usable), now)
        adapted = clients.minimise("adaptation", loss, start, self.recipe, who=now.unlabelled)
        prompts = where_rows(jnp.asarray(now.unlabelled), adapted.params["encoder"], uploads.prompts)
        return state, uploads._replace(
            prompts=prompts, statistics={"votes": adapted.tally, "head": adapted.params["head"]}
        )

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        """The server's head is the unlabelled clients', which start from the mean of the sources'."""
        if not now.unlabelled.any():
            return super().commit(state, now, uploads)
        assert uploads.statistics is not None
        momentum, votes = self.settings.weight_momentum, jax.device_get(uploads.statistics["votes"])
        weights = state["weights"]
        if votes["images"].any():
            weights = momentum * shares(weights * now.active) + (1 - momentum) * self._consensus_focus(votes, now)
            weights = jnp.where(now.active, weights * state["weights"].sum(where=now.active), state["weights"])
        parts = shares(jnp.where((weights * uploads.active).any(), weights * uploads.active, uploads.active))
        head = self.store_task_rows(state["model"]["head"], now, uploads)
        if votes["voted"].any():
            head = weighted_mean(shares(votes["voted"] * jnp.float32(1)), uploads.statistics["head"])
        model = {"encoder": weighted_mean(parts, uploads.prompts), "head": head}
        return {"model": model, "heads": self._with_rows(state["heads"], now, uploads), "weights": weights}

    def _restarted(self, model: Model) -> State:
        heads = jax.tree.map(lambda leaf: leaf[None].repeat(self.federation.clients, 0), model["head"])
        return {"model": model, "heads": heads, "weights": jnp.ones(self.federation.clients)}

    def _classes(self, now: Round) -> np.ndarray:
        return np.asarray(self.federation.task_classes[now.task_ids])

    def _with_rows(self, heads: Heads, now: Round, uploads: Uploads) -> Heads:
        """Each source's own head [K, C, ...], with the rows that it has just trained."""
        in_use = self.federation.class_mask[now.task_ids] & np.asarray(uploads.images > 0)[:, None]
        stored: Heads = jax.vmap(put_rows)(heads, self._classes(now), uploads.heads, in_use)
        return stored

    def _voted_loss(self, sources: Model, usable: np.ndarray, now: Round) -> VotedLoss:
        labelled, progress = (
            np.flatnonzero(~now.unlabelled),
            now.in_phase / max(1, self.federation.rounds_per_phase - 1),
        )
        classes = jnp.asarray((self.task_classes(now) & usable[:, None])[labelled])
        gate = float(np.interp(progress, (0, 1), self.settings.gate))
        return VotedLoss(
            self.encoder, Rows(take(sources, labelled), usable[labelled]), classes, gate, self.settings.mixup
        )

    @staticmethod
    def _consensus_focus(votes: dict[str, np.ndarray], now: Round) -> np.ndarray:
        """[K]: a target weighs its share of images with votes over the clients, and the sources split the rest."""
        weights = votes["voted"] / np.maximum(votes["images"], 1) / now.active.sum()
        values, sources = shapley_values(votes["quality"].sum(0, dtype=float)).clip(0), ~now.unlabelled
        weights[sources] = (1 - weights.sum()) * shares(
            jnp.asarray(values if values.any() else now.active[sources] * 1.0)
        )
        return np.asarray(weights, np.float32)


build = Kd3a
