"""FedMD (Li and Wang, 2019): clients with different backbones learn from their mean logits for public images."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.schema import Index, up_to
from c2prompt_jax.methods import (
    AtClient,
    Batch,
    Clients,
    Federation,
    Objective,
    PerPhase,
    Predictor,
    Round,
    apply_head,
    initial_class_head,
    no_uploads,
    pytree,
)
from c2prompt_jax.methods.parts.adapting import AdaptingSettings
from c2prompt_jax.methods.parts.client_models import ClientModels
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, ModelPixelPredictor, State, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_IMAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Settings(AdaptingSettings):
    name: str = "fedmd"
    publishes_unlabelled: bool = False
    public_images: Annotated[int, up_to(4096)] = 160
    distillation_epochs: Index = 1


def _as_bytes(backbone: "Backbone", own: None, batch: Batch) -> Array:
    return jnp.round(255 * batch.pixels).astype(jnp.uint8)


def _logits(encoder: Encoder, backbone: "Backbone", model: Model, images: Array) -> Array:
    return apply_head(model["head"], encoder.features(backbone, model["encoder"], images / 255, None))


def _public_logits(encoder: Encoder, images: Array, backbone: "Backbone", model: Model) -> Array:
    def of_image(image: Array) -> Array:
        return _logits(encoder, backbone, model, image[None])[0]

    return jnp.asarray(jax.lax.map(of_image, images, batch_size=_IMAGES_AT_ONCE))


@pytree
class ConsensusLoss(Objective):
    """A public image, drawn at random, takes the place of each of the client's own."""

    encoder: Encoder
    images: PyTree  # [P, H, W, 3]
    consensus: Array  # [P, C]
    seen: Array  # [C]

    def terms(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> tuple[Terms, None]:
        rows = jax.vmap(lambda key: jax.random.randint(key, (), 0, len(self.consensus)))(batch.keys)
        errors = _logits(self.encoder, backbone, params, self.images[rows]) - self.consensus[rows]
        return {"consensus": jnp.square(errors).mean(1, where=self.seen)}, None


class FedMd(ClientModels):
    Settings = Settings

    @classmethod
    def refuse_conflicts(cls, settings: Any) -> None:
        if settings.distillation_epochs and not settings.publishes_unlabelled:
            raise C2PromptError(
                "fedmd needs public images, and takes those of the clients without labels, which it sends to everyone. "
                "If they are public, set method.publishes_unlabelled=true."
            )

    @classmethod
    def uses_unlabelled(cls, settings: Any) -> bool:
        return bool(settings.distillation_epochs)

    def initial_head(self, federation: Federation) -> PyTree:
        return initial_class_head(federation)

    def init(self) -> State:
        size, count = self.federation.backbone.architecture.image_size, self.settings.public_images
        return {"images": jnp.zeros((count, size, size, 3), jnp.uint8), "has_images": jnp.array(False)}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if not (publishing := now.unlabelled & now.joining).any():
            if self.settings.distillation_epochs and not state["has_images"]:
                note("No client is without labels, so fedmd has no public images, and each client trains alone.")
            return state
        if self.federation.rounds_per_phase == 1:
            raise C2PromptError("fedmd distils from a phase's second round on. Raise scenario.rounds_per_phase.")
        images, mask = clients.map("public images", _as_bytes, who=publishing, augment=False)
        offered = images[np.asarray(mask)]
        order = jax.random.permutation(self.federation.key("public images", now.phase), len(offered))
        return {"images": jnp.asarray(offered[np.resize(order, len(state["images"]))]), "has_images": jnp.array(True)}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        if now.in_phase and state["has_images"]:  # Before that, no model knows the phase's classes.
            self._distil(state["images"], now, clients)
        for group in self.groups:
            who = group.members & ~now.unlabelled
            clients.minimise(
                "training", ModelLoss(group.from_batch), group.model, self.recipe, who=who, keep=group.entry
            )
        return state, no_uploads(self.federation, now)

    def client_predictor(self, state: State, now: Round, client: int) -> Predictor:
        group = self.group_of(client)
        return ModelPixelPredictor(group.for_testing, group.model, self.federation.task_classes)

    def _distil(self, images: Array, now: Round, clients: Clients) -> None:
        """The images count as traffic once for each phase."""
        logits = []
        for group in self.groups:
            function = Partial(_public_logits, group.from_pixels, PerPhase(images))
            sent = clients.compute("public logits", function, group.model, group.members & ~now.unlabelled)
            logits += list(sent[clients.answered])
        if not logits:
            return
        consensus, seen = jnp.mean(jnp.stack(logits), 0), jnp.asarray(self.federation.seen_classes(now))
        steps = self.settings.distillation_epochs * math.ceil(len(images) / self.federation.train.batch_size)
        for group in self.groups:
            loss, who = (
                ConsensusLoss(group.from_pixels, AtClient(images), consensus, seen),
                group.members & ~now.unlabelled,
            )
            clients.minimise(
                "distillation", loss, group.model, self.recipe._replace(steps=steps), who=who, keep=group.entry
            )


build = FedMd
