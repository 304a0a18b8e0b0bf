"""Tuning the backbone's own weights. The server adds each client's update as it arrives, and holds no copies."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import PyTree, for_each, pytree, where_rows
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.schema import Index, Positive
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import AtClient
from c2prompt_jax.methods.objective import Objective, Wrapped
from c2prompt_jax.methods.parts.encoders import Encoder, TunedWeights, blocks_from
from c2prompt_jax.methods.parts.heads import Heads
from c2prompt_jax.methods.parts.tuning import Model, State, Tuning, TuningSettings
from c2prompt_jax.methods.parts.uploads import no_uploads
from c2prompt_jax.scenarios.rounds import Round


@dataclass(frozen=True)
class WholeModelSettings(TuningSettings):
    encoder_learning_rate: Positive | None = 3e-4
    first_block: Index = 0


@pytree
class OnlyOwnRows(Wrapped):
    """Undoes what a penalty or weight decay does to the rows of the head that a client does not train."""

    def after_step(self, params: Model, own: PyTree) -> Model:
        (trains_row, received), stepped = own[1], self.inner.after_step(params, own[0])
        return dict(stepped, head=where_rows(trains_row, stepped["head"], received))


class WholeModel(Tuning):
    config_defaults: ClassVar = {"train.learning_rate": 3e-4}

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        if federation.train.patch_dropout and self.encoder.reads_pixels:
            raise C2PromptError(
                "train.patch_dropout drops the tokens of a frozen embedding, and this method tunes the embedding. "
                "Set it to 0, or set method.first_block to 1 or more."
            )

    @abstractmethod
    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        """Has the clients train, and merges their models."""

    def build_encoder(self) -> Encoder:
        return TunedWeights(blocks_from(self.settings.first_block, self.federation))

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        return self.play_round(state, now, clients), no_uploads(self.federation, now)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return state

    def averaged(
        self,
        objective: Objective,
        model: Model,
        now: Round,
        clients: Clients,
        weights: np.ndarray | None = None,
        further_rows: np.ndarray | bool = False,
        summarise: bool = False,
    ) -> tuple[Model, PyTree]:
        """The mean of the clients' models, by `weights` [K] or else by their images, and their tallies.

        `further_rows` [C] are the rows of the head that all clients train, besides those of their tasks.
        """
        weights = now.class_counts.sum(1) if weights is None else weights
        trains_row = self.task_classes(now) | further_rows
        own = None, AtClient((trains_row, for_each(len(weights), model["head"])))
        options: dict[str, Any] = {"weights": weights, "summarise": summarise}
        trained = clients.average("training", OnlyOwnRows(objective), model, self.recipe, own, **options)
        head = _undiluted(model["head"], trained.params["head"], weights * clients.answered, trains_row)
        return trained.params | {"head": head}, trained.tally


def _undiluted(before: Heads, mean: Heads, weights: np.ndarray, trains_row: np.ndarray) -> Heads:
    """From a head's `mean` over all clients, each row's mean over those that `trains_row` [K, C] marks."""
    of_row = weights @ trains_row
    factors = np.divide(weights.sum(), of_row, out=np.zeros(len(of_row)), where=of_row > 0).astype(np.float32)
    head: Heads = jax.tree.map(lambda old, new: old + (factors * (new - old).T).T, before, mean)
    return head
