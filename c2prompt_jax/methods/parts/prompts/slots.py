"""The model that Powder and its descendants train: a backbone prompted from mixed slots, under a linear head."""

from dataclasses import field
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import STATIC, Array, PyTree, einsum, pytree, shares, take
from c2prompt_jax.equations import losses
from c2prompt_jax.equations.prompts import Mixture, Slots, compose, selected_slots
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head
from c2prompt_jax.methods.predictor import Predictor

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


def prompted_features(backbone: "Backbone", blocks: tuple[int, ...], hidden: Array, prompts: Array) -> Array:
    """The feature [B, D] with `prompts` [B, E, L, D] joining the sequence before `blocks`."""
    return backbone.finish(hidden, blocks[0], {block: prompts[:, index] for index, block in enumerate(blocks)})


class ClientView(NamedTuple):
    """What one client is sent, besides the mixed slots."""

    mixture: Mixture
    start: Slots  # Its raw slot, as the round started.
    self_relation: Array  # [Y] the largest entry of each class's row of Q.
    fixed_head: Heads | None = None  # Given if the client trains no head.


@pytree
class SlotObjective(Objective):
    """Eq. 12: cross-entropy plus distillation."""

    mixed_pool: Slots
    distillation_weight: Array
    blocks: tuple[int, ...] = field(metadata=STATIC)
    temperature: float = field(metadata=STATIC)

    def forward(self, backbone: "Backbone", params: PyTree, own: ClientView, batch: Batch) -> tuple[Array, Array]:
        change = jax.tree.map(jnp.subtract, params["prompts"], own.start)
        prompts, alpha = compose(batch.query, selected_slots(self.mixed_pool, own.mixture, change), own.mixture.weight)
        features = prompted_features(backbone, self.blocks, batch.hidden, prompts)
        return apply_head(own.fixed_head or params["head"], features), alpha

    def logits(self, backbone: "Backbone", params: PyTree, own: ClientView, batch: Batch) -> Array:
        return self.forward(backbone, params, own, batch)[0]

    def terms(
        self, backbone: "Backbone", params: PyTree, own: ClientView, batch: Batch
    ) -> tuple[dict[str, Array], Array | None]:
        assert batch.targets is not None
        logits, alpha = self.forward(backbone, params, own, batch)
        terms = {
            "cross_entropy": losses.cross_entropy(logits, batch.labels, batch.class_mask),
            "distillation": losses.distillation(
                logits, batch.targets, batch.labels, batch.class_mask, self.temperature
            ),
        }
        return terms, einsum("ben,by->eny", alpha[:, :, 0], batch.membership) if self.tallies_histograms else None

    def weights(self, own: ClientView, labels: Array, mask: Array) -> dict[str, Array]:
        return {"distillation": self.distillation_weight * losses.distillation_weights(own.self_relation[labels], mask)}

    def teach(self, backbone: "Backbone", start: PyTree, own: ClientView, batch: Batch) -> Array:
        return jax.lax.cond(
            self.distillation_weight > 0,
            lambda: self.logits(backbone, start, own, batch),
            lambda: jnp.zeros(batch.membership.shape),
        )


@pytree
class HistogramObjective(SlotObjective):
    """The same loss. Its tally is Eq. 9's histogram of the client's own slot, [E, N, Y]."""

    tallies_histograms = True


@pytree
class SlotPredictor(Predictor):
    """A known task takes its own mixture. Without one, an image takes all started slots, divided by their number."""

    mixed_pool: Slots
    mixtures: Mixture  # By task.
    started: Array
    classifier: Classifier
    blocks: tuple[int, ...] = field(metadata=STATIC)

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        if task is None:
            slots, weight = self.mixed_pool, shares(self.started * 1.0)
        else:
            mixture = take(self.mixtures, task)
            slots, weight = selected_slots(self.mixed_pool, mixture), mixture.weight
        prompts, _ = compose(query, slots, weight)
        return self.classifier(prompted_features(backbone, self.blocks, hidden, prompts), task)
