"""Checks that a new process, which has only a checkpoint or an export, goes on as the old one would have."""

import jax
import numpy as np

from c2prompt_jax.base.arrays import PyTree, used_inputs
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.testing.method.findings import advising, first_inequality, located
from c2prompt_jax.testing.method.predictions import outputs
from c2prompt_jax.testing.method.toy_run import ToyRun, new_server, play, watched


def check_resuming(run: ToyRun) -> None:
    engine = run.engine
    server, first = new_server(engine)
    if path := _first_change(first, run.states[0]):
        raise _unseeded(f"Two calls of {located(run.method.init)}", path)
    server = watched(server, first)
    for before, after in zip(run.states, run.states[1:], strict=False):
        if path := _first_change(play(engine, server, before), after):
            raise _unseeded(f"Two equal runs of round {before.rounds_done}", path)

    for before, after in zip(run.states[1:], run.states[2:], strict=False):
        resumed = f"A new instance that resumes after round {before.rounds_done - 1}"
        with advising(_kept_on_self(run)):
            state = play(engine, watched(*new_server(engine)), before)
        if path := _first_change(state, after):
            raise C2PromptError(f"{resumed} gets another {path}. {_kept_on_self(run)}")


def check_export(run: ToyRun) -> None:
    """As `export` and `load` do, it traces `init` and `predictor`, and keeps only the arrays that the latter reads."""
    engine, state, number = run.engine, run.states[-1].method, run.engine.rounds - 1
    now = engine.timeline.round(number)
    exporting, loading = engine.mode.build_method(engine.timeline), engine.mode.build_method(engine.timeline)
    with advising(f"An export traces init and predictor on a new instance. {_kept_on_self(run)}"):
        jax.eval_shape(exporting.init)
        needed = used_inputs(jax.make_jaxpr(lambda state: exporting.predictor(state, now))(state))
        template = jax.tree.structure(jax.eval_shape(loading.init))
        leaves = [
            leaf if is_read else np.zeros_like(leaf)
            for leaf, is_read in zip(jax.tree.leaves(state), needed, strict=True)
        ]
        found = outputs(engine, loading.predictor(jax.tree.unflatten(template, leaves), now), number)
    if title := first_inequality(found, outputs(engine, run.predictors[-1], number)):
        raise C2PromptError(
            f"A new instance that loads the last state gets other {title} from {located(run.method.predictor)}. "
            + _kept_on_self(run)
        )


def _first_change(found: RunState, wanted: RunState) -> str | None:
    def parts(state: RunState) -> PyTree:
        return {"state": state.method, "state of the rule": state.rule, "memory": state.clients}

    return first_inequality(parts(found), parts(wanted))


def _unseeded(runs: str, path: str) -> C2PromptError:
    return C2PromptError(
        f"{runs} give different values of {path}. Draw random numbers from federation.key(purpose, now.number), or "
        "on a client from batch.keys, and keep nothing in a global or on the class."
    )


def _kept_on_self(run: ToyRun) -> str:
    changed = ", ".join(f"self.{name}" for name in run.changed_attributes)
    suspects = f"The run changed {changed}. " if changed else ""
    return f"{suspects}Nothing on `self` is saved, so keep what changes in the state or in the clients' memory."
