"""Powder (Piao et al., ICML 2024): a slot of prompts for each task, mixed by how related the tasks are."""

from dataclasses import dataclass
from typing import Any

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array
from c2prompt_jax.methods import Clients, Federation, Method, Predictor, Round
from c2prompt_jax.methods.parts.prompts.related_slots import (
    TASK_FREE_DEFAULTS,
    RelatedSlots,
    RelatedSlotSettings,
    SlotState,
)


@dataclass(frozen=True)
class Settings(RelatedSlotSettings):
    name: str = "powder"


class Powder(Method):
    Settings = Settings
    task_free_defaults = TASK_FREE_DEFAULTS

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self._slots = RelatedSlots(settings, federation, self.trains_heads)
        self.first_block = settings.blocks[0]

    def init(self) -> SlotState:
        return self._slots.init()

    def start_phase(self, state: SlotState, now: Round, clients: Clients) -> SlotState:
        return self._slots.start_phase(state, now, clients)

    def train(self, state: SlotState, now: Round, clients: Clients) -> tuple[SlotState, Uploads]:
        return state, self._slots.train(state, now, clients)

    def commit(self, state: SlotState, now: Round, uploads: Uploads) -> SlotState:
        return self._slots.commit(state, now, uploads)

    def end_phase(self, state: SlotState, now: Round, clients: Clients) -> SlotState:
        return self._slots.end_phase(state, now, clients)

    def predictor(self, state: SlotState, now: Round) -> Predictor:
        return self._slots.predictor(state, now)

    def matrices(self, state: SlotState) -> dict[str, Array]:
        return {"R": state.relations}


build = Powder
