"""What the methods that replay share: a client trains the rows of every class that it has had so far."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, take
from c2prompt_jax.base.schema import Blocks, PrefixLength, up_to
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.markers import Memory
from c2prompt_jax.methods.objective import Objective
from c2prompt_jax.methods.parts.encoders import Encoder, FrozenFeature, Prefix
from c2prompt_jax.methods.parts.exemplars import Exemplars, Replayed, herd_exemplars
from c2prompt_jax.methods.parts.heads import apply_head
from c2prompt_jax.methods.parts.tuning import Model, State, Tuning, TuningSettings
from c2prompt_jax.methods.parts.uploads import for_each_client, store_shared, uploads_of
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

ExemplarCount = Annotated[int, up_to(100_000)]


@dataclass(frozen=True)
class PrefixSettings(TuningSettings):
    blocks: Blocks = (4, 5, 6)
    prompt_length: PrefixLength = 8


@dataclass(frozen=True)
class RehearsalSettings(PrefixSettings):
    tunes: Literal["head", "prefix"] = "head"


class Past(NamedTuple):
    """A client's `own`."""

    old: Array  # [C] the classes of its earlier tasks
    current: Array  # [C] those of its task
    exemplars: Any  # Its `Exemplars`, if the method keeps any.
    extra: PyTree = None

    @property
    def known(self) -> Array:
        return self.old | self.current


def replay_logits(encoder: Encoder, backbone: "Backbone", model: Model, replayed: Replayed) -> Array:
    """[B, C]"""
    return apply_head(model["head"], encoder.of_pixels(backbone, model["encoder"], replayed.pixels, replayed.query))


class Rehearsal(Tuning):
    """Clients train the whole `Model`, so a rule sees all of it as the prompts."""

    keeps_exemplars = True  # As many as `method.exemplars`, at each client.

    def build_encoder(self) -> Encoder:
        settings = self.settings
        return Prefix(settings.blocks, settings.prompt_length) if settings.tunes == "prefix" else FrozenFeature(())

    def init(self) -> State:
        return super().init() | {"old": jnp.zeros((self.federation.clients, self.federation.class_count), bool)}

    def initial_client_memory(self) -> dict[str, PyTree]:
        if not self.keeps_exemplars:
            return {}
        return {
            "exemplars": Exemplars.empty(self.federation, self.settings.exemplars, pixels=bool(self.encoder.blocks))
        }

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return state | {"model": self.store_model(state["model"], uploads, state["old"] | self.task_classes(now))}

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        if self.keeps_exemplars:
            herd_exemplars(clients, "exemplars", now.leaving)
        return state | {"old": state["old"] | self.task_classes(now) & now.leaving[:, None]}

    def rehearse(
        self,
        objective: Objective,
        state: State,
        now: Round,
        clients: Clients,
        extra: PyTree = None,
        further_params: dict[str, PyTree] | None = None,
        summarise: bool = False,
    ) -> Uploads:
        """`extra` joins each client's `Past`, and `further_params` its model. Both have the client axis first."""
        memory = Memory("exemplars") if self.keeps_exemplars else None
        own = Past(state["old"], jnp.asarray(self.task_classes(now)), memory, extra)
        params = for_each_client(self.federation, state["model"]) | (further_params or {})
        trained = clients.minimise("training", objective, params, self.recipe, own, summarise=summarise)
        return uploads_of(trained, params, self.federation, now)._replace(statistics=trained.tally)

    @staticmethod
    def store_model(model: Model, uploads: Uploads, trains_row: Array | np.ndarray) -> Model:
        """FedAvg, with each row of the head over the clients that `trains_row` [K, C] marks."""
        stacked, weights = jax.tree.map(lambda leaf: leaf[None], model["head"]), uploads.images[:, None] * trains_row
        head = take(average_rows(stacked, jnp.zeros_like(uploads.task_ids), uploads.prompts["head"], weights), 0)
        encoder = store_shared(model["encoder"], uploads._replace(prompts=uploads.prompts["encoder"]))
        return {"encoder": encoder, "head": head}
