"""FedSpace (Shenaj et al., CVPR Workshops 2023): clients replay noisy class prototypes, which the server pools."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, shares, where_rows
from c2prompt_jax.base.schema import NonNegative, Share
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import Batch, Clients, Round, Rows, apply_head, pytree
from c2prompt_jax.methods.parts.gaussians import ClassSums, WithGaussians, gaussians_of, pooled_means
from c2prompt_jax.methods.parts.rehearsal import Past, Rehearsal, RehearsalSettings
from c2prompt_jax.methods.parts.tuning import Model, State, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(RehearsalSettings):
    name: str = "fedspace"
    prototype_weight: NonNegative = 1e-4
    prototype_update: Share = 0.95


@pytree
class PrototypeReplayLoss(WithGaussians):
    """Each image brings one noisy prototype with it."""

    prototypes: PyTree  # [C, D]
    has_prototype: Array  # [C]
    radius: Array
    weight: float

    def terms(self, backbone: "Backbone", params: Model, own: Past, batch: Batch) -> tuple[Terms, None]:
        def loss(features: Array, labels: Array) -> Array:
            return losses.cross_entropy(apply_head(params["head"], features), labels, own.known)

        def draw(key: Array) -> tuple[Array, Array]:
            for_class, for_noise = jax.random.split(key)
            label = jax.random.categorical(for_class, jnp.where(available, 0.0, -1e30))
            return self.prototypes[label] + self.radius * jax.random.normal(for_noise, self.prototypes.shape[1:]), label

        available = own.known & self.has_prototype
        replay = jnp.where(available.any(), self.weight * loss(*jax.vmap(draw)(batch.keys)), 0)
        return {
            "cross_entropy": loss(self.features(backbone, params, batch), batch.real_labels),
            "prototypes": replay,
        }, None


def pooled_radius(sums: ClassSums, otherwise: Array) -> Array:
    """The mean by images of the clients' r: the root of the variance, averaged over features and classes."""
    moments = gaussians_of(sums)
    has_variance = moments.images > 1
    radii = jnp.sqrt((shares(has_variance * 1.0) * moments.variance.mean(-1)).sum(1))
    weights = shares(moments.images.sum(1) * has_variance.any(1))
    return jnp.where(has_variance.any(), (weights * radii).sum(), otherwise)


class FedSpace(Rehearsal):
    Settings = Settings
    keeps_exemplars = False

    def init(self) -> State:
        classes = self.federation.class_count
        prototypes = {
            "prototypes": jnp.zeros((classes, self.federation.width)),
            "has_prototype": jnp.zeros(classes, bool),
        }
        return super().init() | prototypes | {"radius": jnp.zeros(())}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        prototypes = Rows(state["prototypes"], np.asarray(state["old"]) | self.task_classes(now))
        loss = PrototypeReplayLoss(
            self.encoder, prototypes, state["has_prototype"], state["radius"], self.settings.prototype_weight
        )
        return state, self.rehearse(loss, state, now, clients, summarise=True)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        assert uploads.statistics is not None
        sums, old = {name: uploads.statistics[name] for name in ("images", "sums", "squares")}, state["prototypes"]
        means, images = pooled_means(sums, self.federation.task_classes[now.task_ids], self.federation.class_count)
        smoothed = where_rows(state["has_prototype"], old + self.settings.prototype_update * (means - old), means)
        return super().commit(state, now, uploads) | {
            "prototypes": where_rows(images > 0, smoothed, old),
            "has_prototype": state["has_prototype"] | (images > 0),
            "radius": pooled_radius(sums, state["radius"]),
        }


build = FedSpace
