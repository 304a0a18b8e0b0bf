"""What the C²Prompt authors' code does instead of the paper's equations.

There is no softmax, no τ and no matrix over components: it is Powder with other relations and more selected tasks.
The loss of its compensation prompts is unknown, so they take the paper's loss with that code's small budget.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.schema import Constraint, Count, Index, Positive, Steps
from c2prompt_jax.equations import relations
from c2prompt_jax.equations.distributions import Moments
from c2prompt_jax.methods import Clients, Federation, Method, Predictor, Round, pytree
from c2prompt_jax.methods.parts.prompts.class_aware import ClassAwareSettings, class_aware_rule
from c2prompt_jax.methods.parts.prompts.class_statistics import gather_moments, no_moments
from c2prompt_jax.methods.parts.prompts.compensation import Compensation, CompensationSettings
from c2prompt_jax.methods.parts.prompts.related_slots import (
    TASK_FREE_DEFAULTS,
    RelatedSlots,
    RelatedSlotSettings,
    SlotState,
)


@dataclass(frozen=True)
class Settings(CompensationSettings, ClassAwareSettings, RelatedSlotSettings):
    name: str = "c2prompt_released"
    cpa: bool = False
    lcdc_steps: Steps | None = 20
    lcdc_learning_rate: Positive = 5e-6
    round_exponents: Annotated[tuple[Positive, ...], Constraint(bool, "at least one value")] = (1.0, 0.95, 0.9)
    top_tasks: Count | None = 5
    top_tasks_per_phase: Index = 1
    late_top_tasks: Count | None = None
    late_from_round: Index = 6


@pytree
class State(SlotState):
    class_moments: Moments  # Of every real class, over all tasks so far.


class Released(Method):
    Settings = Settings
    task_free_defaults = TASK_FREE_DEFAULTS

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self._slots = RelatedSlots(
            settings, federation, self.trains_heads, gathers_histograms=True, selection=self.selection
        )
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
        exponent = self.settings.round_exponents[min(now.in_phase, len(self.settings.round_exponents) - 1)]
        positional = relations.positional_task_relations(state.signatures, state.covered, exponent)
        state = self._slots.with_relations(state, now, positional)
        uploads = self._slots.train(state, now, clients, self._compensation.label_tokens)
        return state, uploads._replace(class_statistics=state.class_moments if self.settings.lcdc else None)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return self._slots.commit(state, now, uploads)

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        return self._slots.end_phase(state, now, clients)

    def predictor(self, state: State, now: Round) -> Predictor:
        return self._slots.predictor(state, now)

    def matrices(self, state: State) -> dict[str, Array]:
        return {"R": state.relations}

    def selection(self, now: Round) -> tuple[int, int]:
        """How many slots a task selects in this round, and the most that it does in any."""
        settings, first = self.settings, self._slots.top_tasks
        most = max(first + settings.top_tasks_per_phase * (self.federation.phases - 1), settings.late_top_tasks or 0)
        if settings.late_top_tasks and now.number >= settings.late_from_round:
            return settings.late_top_tasks, most
        return first + settings.top_tasks_per_phase * now.phase, most


build = Released
