"""What a run carries from one round to the next."""

from typing import Any, NamedTuple

import jax

from c2prompt_jax.base.arrays import PyTree


class _OfTheServer(NamedTuple):
    rounds_done: int
    method: PyTree
    rule: PyTree = None


@jax.tree_util.register_pytree_with_keys_class
class RunState(_OfTheServer):
    """All that a run carries from one round to the next. As a tuple it has the server's three parts.

    Attributes:
        rounds_done: The completed rounds, which is also the next round's number.
        method: The method's state, a pytree.
        rule: The state of a rule with memory.
        clients: The simulated clients' memory by entry, with the client axis first. No method or rule is given it.
    """

    clients: PyTree = None

    def __new__(cls, rounds_done: int, method: PyTree, rule: PyTree = None, clients: PyTree = None) -> "RunState":
        state = super().__new__(cls, rounds_done, method, rule)
        state.clients = clients
        return state

    def _replace(self, **changes: Any) -> "RunState":
        return RunState(**{**self._asdict(), "clients": self.clients, **changes})

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, PyTree]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in (*self._fields, "clients")], None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Any) -> "RunState":
        return cls(*parts)


def joined(states: list[RunState]) -> RunState:
    """Combines several federations' states into one whose fields are lists."""
    parts = ([getattr(state, name) for state in states] for name in ("method", "rule", "clients"))
    return RunState(states[0].rounds_done, *parts)


def separated(state: RunState) -> list[RunState]:
    rules, memories = (part or [None] * len(state.method) for part in (state.rule, state.clients))
    return [RunState(state.rounds_done, *own) for own in zip(state.method, rules, memories, strict=True)]
