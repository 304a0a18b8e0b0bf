"""What the C²Prompt authors' code does instead of the paper's equations.

There is no softmax, no τ and no matrix over components: it is Powder with other relations and more selected tasks.
The loss of its compensation prompts is unknown, so they take the paper's loss with that code's small budget.
"""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.schema import Constraint, Count, Index, Positive, Steps
from c2prompt_jax.equations import relations
from c2prompt_jax.methods.interface import Clients, Round
from c2prompt_jax.methods.prompting import c2prompt


@dataclass(frozen=True)
class Settings(c2prompt.Settings):
    name: str = "c2prompt_released"
    cpa: bool = False
    lcdc_steps: Steps | None = 20
    lcdc_learning_rate: Positive = 5e-6
    round_exponents: Annotated[tuple[Positive, ...], Constraint(bool, "at least one value")] = (1.0, 0.95, 0.9)
    top_tasks: Count | None = 5
    top_tasks_per_phase: Index = 1
    late_top_tasks: Count | None = None
    late_from_round: Index = 6


class Released(c2prompt.C2Prompt):
    Settings = Settings

    def train(self, state: Any, now: Round, clients: Clients) -> tuple[Any, Uploads]:
        return super().train(self._related(state, now), now, clients)

    def selection(self, now: Round) -> tuple[int, int]:
        settings, (first, _) = self.settings, super().selection(now)
        most = max(first + settings.top_tasks_per_phase * (self.federation.phases - 1), settings.late_top_tasks or 0)
        if settings.late_top_tasks and now.number >= settings.late_from_round:
            return settings.late_top_tasks, most
        return first + settings.top_tasks_per_phase * now.phase, most

    def _related(self, state: c2prompt.State, now: Round) -> c2prompt.State:
        exponents = self.settings.round_exponents
        exponent = exponents[min(now.in_phase, len(exponents) - 1)]
        return replace(state, relations=relations.positional_task_relations(state.signatures, state.covered, exponent))


build = Released
