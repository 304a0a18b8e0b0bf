"""Records a round's local training, or answers it from a record, so that its aggregation can be repeated."""

from dataclasses import dataclass, field
from typing import NamedTuple

from c2prompt_jax.aggregation.interface import has_prompts_and_head, prompts_and_head
from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.methods.requests import Backend, Minimise, Reply, Request, Trained, is_training


class Record(NamedTuple):
    """Its field names are keys of the stored format."""

    state: PyTree  # The method's, as training started.
    trained: Trained | None  # Before any fault.
    trained_later: tuple[Trained, ...] = ()  # If the method trains more than once in a round.

    @classmethod
    def of(cls, state: PyTree, results: list[Trained]) -> "Record":
        return cls(state, results[0] if results else None, tuple(results[1:]))


@dataclass
class Recorder:
    backend: Backend
    replayed: Record | None = None  # If given, nobody trains.
    results: list[Trained] = field(default_factory=list)

    def answer(self, request: Request) -> Reply:
        if not (isinstance(request, Minimise) and is_training(request)):
            return self.backend.answer(request)
        if self.replayed is None:
            reply = self.backend.answer(request)
            self.results.append(reply.values._replace(params=as_recorded(reply.values.params)))
            return reply
        trained = [self.replayed.trained, *self.replayed.trained_later][len(self.results)]
        assert trained is not None
        self.results.append(trained)
        params = trained.params if has_prompts_and_head(request.params) else prompts_and_head(trained.params)[0]
        return Reply(trained._replace(params=params), request.who)


def as_recorded(params: PyTree) -> PyTree:
    """In the two parts that a rule sees, which is how every format has stored them."""
    return params if has_prompts_and_head(params) else {"prompts": params, "head": None}
