"""FedEMA (Zhuang et al., ICLR 2022): BYOL, where a client keeps more of its own network the further that moved.

Labels are read only by the ridge probe, which scores the encoder as a phase ends.
"""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.aggregation.averaging import client_shares, weighted_mean
from c2prompt_jax.base.arrays import Array, PyTree, unit, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.schema import Count, NonNegative, Positive, Probability
from c2prompt_jax.methods import (
    Batch,
    Classifier,
    Clients,
    Federation,
    Keep,
    Memory,
    Objective,
    Round,
    Trained,
    for_each_client,
    pytree,
    uploads_of,
)
from c2prompt_jax.methods.parts.adapted_ridge import AdaptedFeatures, RidgePredictor, blank_ridge, solved_ridge
from c2prompt_jax.methods.parts.adapting import Adapting, AdaptingSettings
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.perceptron import apply_perceptron, initial_perceptron
from c2prompt_jax.methods.parts.tuning import Model, State, Terms

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_NETWORKS = "networks"
Networks = dict[str, PyTree]  # A client's "online" and "target" networks, its "divergence" d and its "scale" λ.


@dataclass(frozen=True)
class Settings(AdaptingSettings):
    name: str = "fedema"
    tunes: Literal["lora", "prefix"] = "lora"
    projector_widths: tuple[Count, Count] = (1024, 256)
    target_decay: Probability = 0.99
    own_share: NonNegative = 0.7
    regulariser: Positive | None = None


def _as_target(online: Model) -> PyTree:
    return {"encoder": online["encoder"], "projector": online["head"]["projector"]}


@pytree
class BootstrapLoss(Objective):
    encoder: Encoder
    decay: float

    def terms(self, backbone: "Backbone", params: Networks, own: None, batch: Batch) -> tuple[Terms, None]:
        assert batch.views is not None
        inputs = jnp.concatenate([batch.hidden, backbone.encode(batch.views[:, 0], self.encoder.first_block)])

        def projected(network: PyTree) -> Array:
            return apply_perceptron(
                network["projector"], self.encoder.features(backbone, network["encoder"], inputs, None)
            )

        guesses = apply_perceptron(params["online"]["head"]["predictor"], projected(_as_target(params["online"])))
        targets = jnp.roll(projected(jax.lax.stop_gradient(params["target"])), len(batch.mask), axis=0)
        return {"bootstrap": (2 - 2 * (unit(guesses) * unit(targets)).sum(1)).reshape(2, -1).sum(0)}, None

    def after_step(self, params: Networks, own: None) -> Networks:
        return params | {"target": _between(params["target"], _as_target(params["online"]), self.decay)}


def _between(first: PyTree, second: PyTree, share_of_first: Array | float) -> PyTree:
    return jax.tree.map(lambda one, other: other + share_of_first * (one - other), first, second)


def _receive(networks: Networks, received: Model) -> tuple[Networks, None]:
    online = _between(networks["online"], received, jnp.minimum(1, networks["scale"] * networks["divergence"]))
    target = where_rows(networks["divergence"] > 0, networks["target"], _as_target(received))
    return networks | {"online": online, "target": target}, None


def _send_online(own_share: float, before: Networks, trained: Trained) -> tuple[Networks, Trained]:
    after = trained.params
    moved = jax.tree.map(
        lambda new, old: jnp.sqrt(jnp.square(new - old).sum()), after["online"]["encoder"], before["online"]["encoder"]
    )
    divergence = jnp.mean(jnp.stack(jax.tree.leaves(moved)))
    scale = jnp.where(before["divergence"] > 0, before["scale"], own_share / jnp.maximum(divergence, 1e-12))
    return after | {"divergence": divergence, "scale": scale}, trained._replace(params=after["online"])


class FedEma(Adapting):
    Settings = Settings

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        train = federation.train
        if train.weight_decay or train.optimizer == "adamw" or train.patch_dropout:
            raise C2PromptError(
                "fedema's target network only follows the online one, on views with all their patches. "
                "Use adam or sgd, with no train.weight_decay and no train.patch_dropout."
            )

    @classmethod
    def uses_unlabelled(cls, settings: Any) -> bool:
        return True

    def init(self) -> State:
        (hidden, width), keys = self.settings.projector_widths, jax.random.split(self.federation.key("projector"))
        head = {
            "projector": initial_perceptron(keys[0], self.federation.width, hidden, width),
            "predictor": initial_perceptron(keys[1], width, hidden, width),
        }
        online = {"encoder": self.encoder.init(self.federation), "head": head}
        return {"online": online} | blank_ridge(self.federation.class_count, self.federation.width)

    def initial_client_memory(self) -> dict[str, Networks]:
        online = self.init()["online"]
        return {_NETWORKS: {"online": online, "target": _as_target(online), "divergence": 0.0, "scale": 0.0}}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if self.federation.train.augment != "crop":
            note("fedema learns from how two views of an image differ, so it wants train.augment=crop.")
        return state

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        clients, copies = clients.without_labels(), for_each_client(self.federation, state["online"])
        clients.remember(Keep(_NETWORKS, _receive), copies, now.active)
        loss, keep = (
            BootstrapLoss(self.encoder, self.settings.target_decay),
            Keep(_NETWORKS, partial(_send_online, self.settings.own_share)),
        )
        trained = clients.minimise("training", loss, Memory(_NETWORKS), self.recipe, who=now.active, views=1, keep=keep)
        uploads = uploads_of(trained, copies, self.federation, now)
        # A rule weighs clients by their counts, so those keep each client's number of images and nothing of its labels.
        return state, uploads._replace(class_counts=jnp.zeros_like(uploads.class_counts).at[:, 0].set(now.images))

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return state | {"online": weighted_mean(client_shares(uploads), uploads.prompts)}

    def before_testing(self, state: State, now: Round, clients: Clients) -> State:
        if not (now.joining & ~now.unlabelled).any():
            return state
        return state | solved_ridge(state["statistics"], self._features(state), clients, self.settings.regulariser)

    def predictor(self, state: State, now: Round) -> RidgePredictor:
        return RidgePredictor(self._features(state), Classifier.of_classes(state["ridge"], self.federation))

    def trained_parameters(self, params: Networks) -> dict[str, int]:
        return super().trained_parameters(params["online"])

    def _features(self, state: State) -> AdaptedFeatures:
        return AdaptedFeatures(self.encoder, state["online"]["encoder"], None, self.federation.class_count)


build = FedEma
