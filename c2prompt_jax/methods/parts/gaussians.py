"""Each holding's diagonal Gaussians of its classes' trained features, and a head that is refitted on samples."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
import optax

from c2prompt_jax.base.arrays import Array, PyTree, einsum, put_rows, pytree, take, unit, where_rows
from c2prompt_jax.equations import losses
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.parts.heads import Heads, apply_head
from c2prompt_jax.methods.parts.tuning import ModelLoss
from c2prompt_jax.methods.recipe import Optimizer
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

ClassSums = dict[str, Array]  # "images" [Y], and the "sums" [Y, D] of their features and of their "squares".


def sums_by_class(features: Array, batch: Batch) -> ClassSums:
    return {"images": batch.membership.sum(0), "sums": einsum("by,bd->yd", batch.membership, features)}


def pooled_means(sums: ClassSums, classes: np.ndarray, class_count: int) -> tuple[Array, Array]:
    """From sums [..., Y, ...] of the real `classes` [..., Y], each real class's mean [C, D] and images [C]."""
    images = jnp.zeros(class_count).at[classes].add(sums["images"])
    totals = jnp.zeros((class_count, sums["sums"].shape[-1])).at[classes].add(sums["sums"])
    return totals / jnp.maximum(images, 1)[:, None], images


@pytree
class WithGaussians(ModelLoss):
    """Its summary is the `ClassSums` of the trained model's features."""

    def summarise(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> ClassSums:
        features = self.features(backbone, params, batch)
        return sums_by_class(features, batch) | {"squares": sums_by_class(jnp.square(features), batch)["sums"]}


@jax.jit
def gaussians_of(sums: ClassSums) -> Moments:
    """With the unbiased variance, which is 0 for a single image."""
    images = sums["images"][..., None]
    mean = sums["sums"] / jnp.maximum(images, 1)
    scatter = jnp.where(images > 1, sums["squares"] - mean * sums["sums"], 0).clip(0)
    return Moments(mean, scatter / jnp.maximum(images - 1, 1), sums["images"])


def no_gaussians(federation: Federation) -> Moments:
    """[H, Y, ...]"""
    shape = federation.task_classes[federation.holding_tasks].shape
    return Moments(jnp.zeros((*shape, federation.width)), jnp.zeros((*shape, federation.width)), jnp.zeros(shape))


def store_gaussians(gaussians: Moments, now: Round, sums: ClassSums, answered: Array | np.ndarray) -> Moments:
    own = {name: sums[name] for name in ("images", "sums", "squares")}
    stored: Moments = put_rows(gaussians, now.holding_ids, gaussians_of(own), answered)
    return stored


@dataclass(frozen=True)
class Refit:
    """An epoch has one step for each class, of `samples` features from all classes."""

    optimizer: Optimizer
    learning_rate: float
    epochs: int
    samples: int
    variance_factor: float = 1.0
    temperature: float | None = None  # If given, the logits are scaled to length 1 and divided by it.

    def __call__(
        self, head: Heads, gaussians: Moments, holdings: np.ndarray, federation: Federation, now: Round
    ) -> Heads:
        """Trains the rows of the classes that the chosen `holdings` [H] have, against each other."""
        chosen = gaussians._replace(images=gaussians.images * holdings[:, None])
        components = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), chosen)
        classes = federation.task_classes[federation.holding_tasks].ravel()
        refitted: Heads = _refit(self, head, components, classes, federation.key("refit", now.number))
        return refitted


def sample_features(
    components: Moments, classes: Array, class_count: int, key: Array, count: int
) -> tuple[Array, Array]:
    """Features [count, D] and their classes: a class at random, then one of its `components` [N, ...] by images."""
    of_class = jax.ops.segment_sum(components.images, classes, class_count)[classes]
    for_choice, for_noise = jax.random.split(key)
    chosen = jax.random.choice(for_choice, len(classes), (count,), p=components.images / jnp.maximum(of_class, 1))
    mean, variance, _ = take(components, chosen)
    return mean + jnp.sqrt(variance) * jax.random.normal(for_noise, mean.shape), classes[chosen]


@partial(jax.jit, static_argnums=0)
def _refit(refit: Refit, head: Heads, components: Moments, classes: Array, key: Array) -> Heads:
    present = jax.ops.segment_sum(components.images, classes, len(head["bias"])) > 0
    steps = present.sum()
    components = components._replace(variance=refit.variance_factor * components.variance)
    optimizer = refit.optimizer.build(refit.learning_rate, lambda step: step // steps / max(refit.epochs, 1))

    def loss(head: Heads, features: Array, labels: Array) -> Array:
        logits = apply_head(head, features)
        logits = logits if refit.temperature is None else unit(logits * present) / refit.temperature
        return losses.cross_entropy(logits, labels, present).mean()

    def step(index: Array, carry: PyTree) -> PyTree:
        samples = sample_features(components, classes, len(present), jax.random.fold_in(key, index), refit.samples)
        updates, optimiser_state = optimizer.update(jax.grad(loss)(carry[0], *samples), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), optimiser_state

    trained = jax.lax.fori_loop(0, refit.epochs * steps, step, (head, optimizer.init(head)))[0]
    refitted: Heads = where_rows(present, trained, head)
    return refitted
