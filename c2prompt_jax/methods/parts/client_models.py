"""Clients that each keep a model of their own, on a backbone of their own. No model ever leaves its client."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, count_values, pytree
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.methods.markers import AtClient, Memory
from c2prompt_jax.methods.parts.adapting import DEFAULTS, chosen_encoder
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.tuning import Model
from c2prompt_jax.methods.predictor import Predictor
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@pytree
class OnBackbone(Encoder):
    """Another encoder, from pixels, on `backbone` or else on the run's own."""

    inner: Encoder
    backbone: PyTree

    @property
    def reads_pixels(self) -> bool:
        return True

    def init(self, federation: Federation, *position: int) -> PyTree:
        return self.inner.init(federation, *position)

    def features(self, backbone: "Backbone", params: PyTree, inputs: Array, query: Array | None) -> Array:
        own = backbone if self.backbone is None else self.backbone
        return self.inner.of_pixels(own, params, inputs) if self.blocks else own.finish(own.embed(inputs), 0)


@dataclass(frozen=True)
class Group:
    """The clients that have one backbone."""

    entry: str  # Of their memory, which has their model.
    members: np.ndarray  # [K]
    federation: Federation  # With their backbone.
    encoder: Encoder
    other_backbone: "Backbone | None"  # None if it is the run's own, whose frozen results the engine keeps.

    @property
    def model(self) -> Any:
        return Memory(self.entry)

    @property
    def from_pixels(self) -> OnBackbone:
        """For a request."""
        return OnBackbone(self.encoder.blocks, self.encoder, AtClient(self.other_backbone))

    @property
    def from_batch(self) -> Encoder:
        return self.encoder if self.other_backbone is None else self.from_pixels

    @property
    def for_testing(self) -> OnBackbone:
        return OnBackbone(self.encoder.blocks, self.encoder, self.other_backbone)


class ClientModels(Method):
    has_client_models = True
    config_defaults: ClassVar = DEFAULTS

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.recipe = Recipe.of(federation.train, settings.encoder_learning_rate)
        self.first_block = chosen_encoder(settings, federation).first_block
        listed = federation.client_backbones or (federation.backbone,)
        of_client = np.resize([id(backbone) for backbone in listed], federation.clients)
        distinct = {id(backbone): backbone for backbone in listed}.values()
        self.groups = [
            self._group(index, backbone, of_client == id(backbone)) for index, backbone in enumerate(distinct)
        ]

    @abstractmethod
    def initial_head(self, federation: Federation) -> PyTree:
        """All that a client trains above its encoder. `federation` has that client's backbone."""

    def initial_client_memory(self) -> dict[str, Model]:
        return {
            group.entry: {"encoder": group.encoder.init(group.federation), "head": self.initial_head(group.federation)}
            for group in self.groups
        }

    def commit(self, state: Any, now: Round, uploads: Uploads) -> Any:
        return state

    def predictor(self, state: Any, now: Round) -> Predictor:
        raise C2PromptError(f"Under {self.settings.name}, only the clients have models.")

    def trained_parameters(self, params: Model) -> dict[str, int]:
        return {"prompts": count_values(params["encoder"]), "head": count_values(params["head"]), "label_tokens": 0}

    def group_of(self, client: int) -> Group:
        return next(group for group in self.groups if group.members[client])

    def _group(self, index: int, backbone: "Backbone", members: np.ndarray) -> Group:
        shape, is_runs_own = backbone.architecture, backbone is self.federation.backbone
        own = replace(self.federation, backbone=backbone, width=shape.width, depth=shape.depth)
        return Group(
            f"model_{index}", members, own, chosen_encoder(self.settings, own), None if is_runs_own else backbone
        )
