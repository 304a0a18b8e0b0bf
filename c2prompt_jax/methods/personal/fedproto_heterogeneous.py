"""FedProto (Tan et al., AAAI 2022) across backbones: only the class means of features of a common width travel."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, einsum, take
from c2prompt_jax.base.schema import Count, NonNegative
from c2prompt_jax.equations.losses import cross_entropy
from c2prompt_jax.methods import (
    Batch,
    Clients,
    Federation,
    Objective,
    PixelPredictor,
    Round,
    Rows,
    apply_head,
    no_uploads,
    pytree,
)
from c2prompt_jax.methods.parts.adapting import AdaptingSettings
from c2prompt_jax.methods.parts.client_models import ClientModels
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.gaussians import ClassSums, sums_by_class
from c2prompt_jax.methods.parts.perceptron import initial_layer
from c2prompt_jax.methods.parts.tuning import Model, State, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(AdaptingSettings):
    name: str = "fedproto_heterogeneous"
    prototype_weight: NonNegative = 1.0
    prototype_width: Count = 512
    predicts_by: Literal["prototypes", "head"] = "prototypes"


def _projected(model: Model, features: Array) -> Array:
    return einsum("bd,zd->bz", features, model["head"]["projection"])


@pytree
class PrototypeLoss(Objective):
    encoder: Encoder
    prototypes: PyTree  # [C, Z]
    class_weights: Array  # [C] 0 for a class that has no prototype yet

    def terms(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> tuple[Terms, None]:
        common = _projected(params, self.encoder.in_training(backbone, params["encoder"], batch))
        logits = apply_head(take(params["head"]["classifier"], batch.classes), common)
        error = jnp.square(common - self.prototypes[batch.real_labels]).mean(1)
        return {
            "cross_entropy": cross_entropy(logits, batch.labels, batch.class_mask),
            "prototype": self.class_weights[batch.real_labels] * error,
        }, None

    def summarise(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> ClassSums:
        return sums_by_class(_projected(params, self.encoder.of_batch(backbone, params["encoder"], batch)), batch)


@pytree
class NearestPrototype(PixelPredictor):
    encoder: Encoder
    model: Model
    prototypes: State | None  # With None, the client's own classifier decides.
    task_classes: np.ndarray

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        common = _projected(self.model, self.encoder.features(backbone, self.model["encoder"], hidden, None))
        if self.prototypes is None:
            logits = apply_head(self.model["head"]["classifier"], common)
        else:
            distances = jnp.square(common[:, None] - self.prototypes["means"]).sum(2)
            logits = jnp.where(self.prototypes["known"], -distances / 2, -1e30)
        return logits if task is None else logits[:, self.task_classes[task]]


class FedProtoHeterogeneous(ClientModels):
    Settings = Settings

    def initial_head(self, federation: Federation) -> PyTree:
        first, second = jax.random.split(federation.key("head"))
        width = self.settings.prototype_width
        return {
            "projection": initial_layer(first, federation.width, width)["weight"],
            "classifier": initial_layer(second, width, federation.class_count),
        }

    def init(self) -> State:
        classes = self.federation.class_count
        return {"means": jnp.zeros((classes, self.settings.prototype_width)), "known": jnp.zeros(classes, bool)}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        classes = self.federation.task_classes[now.task_ids]
        needed = (classes[..., None] == np.arange(self.federation.class_count)).any(1)
        sums, images = np.zeros((*classes.shape, self.settings.prototype_width), np.float32), np.zeros(classes.shape)
        for group in self.groups:
            weights = self.settings.prototype_weight * state["known"]
            loss = PrototypeLoss(group.from_batch, Rows(state["means"], needed), weights)
            options: dict[str, Any] = {"who": group.members, "keep": group.entry, "summarise": True}
            sent = clients.minimise("training", loss, group.model, self.recipe, **options).tally
            arrived = clients.answered
            sums[arrived], images[arrived] = sent["sums"][arrived], sent["images"][arrived]
        means, has_class = sums / np.maximum(images, 1)[..., None], (images > 0).ravel()
        return {
            "means": average_rows(state["means"], classes.ravel(), means.reshape(len(has_class), -1), has_class),
            "known": state["known"].at[classes.ravel()].max(has_class),
        }, no_uploads(self.federation, now)

    def client_predictor(self, state: State, now: Round, client: int) -> NearestPrototype:
        group, prototypes = self.group_of(client), state if self.settings.predicts_by == "prototypes" else None
        return NearestPrototype(group.for_testing, group.model, prototypes, self.federation.task_classes)


build = FedProtoHeterogeneous
