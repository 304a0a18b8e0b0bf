"""C²Prompt (NeurIPS 2025), by the paper's equations: Powder with two additions.

Local class distribution compensation (LCDC) learns input tokens that pull a client's features of a class towards
that class's global distribution. Class-aware prompt aggregation (CPA) mixes components that serve the same classes.
"""

from dataclasses import dataclass, replace
from typing import Any

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods import Clients, Federation, Method, Predictor, Round, pytree
from c2prompt_jax.methods.feature_statistics import GatheredStatistics
from c2prompt_jax.methods.parts.prompts.class_aware import ClassAwareSettings, class_aware_rule
from c2prompt_jax.methods.parts.prompts.class_statistics import gather_moments, no_moments, statistics_of
from c2prompt_jax.methods.parts.prompts.compensation import Compensation, CompensationSettings
from c2prompt_jax.methods.parts.prompts.related_slots import (
    TASK_FREE_DEFAULTS,
    RelatedSlots,
    RelatedSlotSettings,
    SlotState,
)


@dataclass(frozen=True)
class Settings(CompensationSettings, ClassAwareSettings, RelatedSlotSettings):
    name: str = "c2prompt"


@pytree
class State(SlotState):
    class_moments: Moments  # Of every real class, over all tasks so far.


class C2Prompt(Method):
    Settings = Settings
    task_free_defaults = TASK_FREE_DEFAULTS

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self._slots = RelatedSlots(settings, federation, self.trains_heads, gathers_histograms=True)
        self._compensation = Compensation(settings, federation)
        self.first_block, self.label_token_count = settings.blocks[0], self._compensation.token_count
        if settings.cpa:
            self.aggregator = class_aware_rule(settings)

    def init(self) -> State:
        return State(**vars(self._slots.init()), class_moments=no_moments(self.federation))

    def initial_client_memory(self) -> dict[str, PyTree]:
        return self._compensation.initial_memory()

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if self.settings.lcdc and now.joining.any():
            state = replace(state, class_moments=gather_moments(state.class_moments, self.federation, now, clients))
            self._compensation.train(state.class_moments, now, clients)
        return self._slots.start_phase(state, now, clients)

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        uploads = self._slots.train(state, now, clients, self._compensation.label_tokens)
        return state, uploads._replace(class_statistics=state.class_moments if self.settings.lcdc else None)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return self._slots.commit(state, now, uploads)

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        return self._slots.end_phase(state, now, clients)

    def predictor(self, state: State, now: Round) -> Predictor:
        return self._slots.predictor(state, now)

    def gathered_statistics(self, state: State) -> GatheredStatistics | None:
        return statistics_of(state.class_moments) if self.settings.lcdc else None

    def matrices(self, state: State) -> dict[str, Array]:
        return {"R": state.relations}


build = C2Prompt
