"""CODA-Prompt (Smith et al., CVPR 2023), federated: each task trains a slot, and every image's prefix draws on all."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import average_rows
from c2prompt_jax.equations.prompts import Slots
from c2prompt_jax.methods import Clients, Federation, Method, Predictor, Round, pytree
from c2prompt_jax.methods.parts.heads import Heads, initial_heads, store_heads
from c2prompt_jax.methods.parts.prompts.prefix_slots import CodaObjective, PrefixSlots, PrefixSlotSettings


@dataclass(frozen=True)
class Settings(PrefixSlotSettings):
    name: str = "fed_coda"


@pytree
class State:
    pool: Slots  # A slot for each task.
    heads: Heads


class FedCoda(Method):
    Settings = Settings
    task_free_defaults: ClassVar = {"train.learning_rate": 1e-3}

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self._slots = PrefixSlots(settings, federation)
        self.first_block = settings.blocks[0]

    def init(self) -> State:
        return State(self._slots.init(), initial_heads(self.federation))

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        return replace(state, pool=self._slots.with_new_slots(state.pool, now))

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        objective = CodaObjective(self._slots.prefixer(self._slots.other_slots(state.pool, now), now))
        return state, self._slots.train(objective, state.pool, state.heads, now, clients)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        pool = average_rows(state.pool, now.task_ids, uploads.prompts, uploads.images)
        return replace(state, pool=pool, heads=store_heads(state.heads, self.federation, now, uploads))

    def predictor(self, state: State, now: Round) -> Predictor:
        return self._slots.predictor(state.pool, state.heads, now)


build = FedCoda
