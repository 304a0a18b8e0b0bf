"""Checks a method on generated images and a small random backbone."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import jax

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.base.messages import audience
from c2prompt_jax.config.resolving import method_name
from c2prompt_jax.deployment.rehearsal import check_sendable
from c2prompt_jax.methods import Method, registry
from c2prompt_jax.testing.method.absence import check_dropout, check_empty_client
from c2prompt_jax.testing.method.findings import reporting
from c2prompt_jax.testing.method.padding import check_micro_batches, check_padding
from c2prompt_jax.testing.method.predictions import check_batch_independence, check_learning, check_logits
from c2prompt_jax.testing.method.resuming import check_export, check_resuming
from c2prompt_jax.testing.method.rows import check_rows
from c2prompt_jax.testing.method.toy import toy_experiment, toy_settings
from c2prompt_jax.testing.method.toy_run import ToyRun, checking_device

# Resuming is first, since the others take it that equal runs are equal. Learning is last, since it names no cause.
_CHECKS: dict[str, Callable[[ToyRun], None]] = {
    "resuming": check_resuming,
    "export": check_export,
    "batch_independence": check_batch_independence,
    "padding": check_padding,
    "micro_batches": check_micro_batches,
    "rows": check_rows,
    "empty_client": check_empty_client,
    "dropout": check_dropout,
    "sites": lambda run: check_sendable(run.engine),
    "learning": check_learning,
}


def check_method(
    method: str | type[Method],
    *,
    fields: Mapping[str, Any] | None = None,
    scenarios: str | Sequence[str] = "class_incremental",
    skip: str | Sequence[str] = (),
) -> None:
    """Raises a `C2PromptError` that says what to fix, if a method would fail in a run or give a wrong one.

    Four clients learn six colours in two phases of two rounds, on a random backbone of 12 blocks and width 32.
    `docs/checking-a-method.md` says what is checked. It needs no network, and prints and keeps nothing.

    Args:
        method: A class, registered or not, or a name.
        fields: Config fields by dotted name, such as `{"method.rank": 2, "train.learning_rate": 0.1}`.
        scenarios: One or several of "class_incremental", "overlapping" and "domains". Each takes up to about a minute.
        skip: Checks that the method fails by design: any of "resuming", "export", "batch_independence", "padding",
            "micro_batches", "rows", "empty_client", "dropout", "sites" and "learning". Shapes are always checked.
    """
    for name in (skipped := _listed(skip)):
        if name not in _CHECKS:
            raise unknown("check to skip", name, _CHECKS)
    if not _listed(scenarios):
        raise C2PromptError("check_method needs at least one scenario, such as scenarios='overlapping'.")
    with _registered(method) as name, audience(quiet=True), jax.default_device(checking_device()):
        if registry.find(name).has_client_models:
            raise C2PromptError(f"check_method checks the server's model, and under {name} the server has none.")
        for settings in [toy_settings(name, scenario, fields or {}) for scenario in _listed(scenarios)]:
            failed = f"The method {name} failed the {{}} check, in the {settings.scenario.name} scenario".format
            with reporting(failed("shapes")):
                run = ToyRun(toy_experiment(settings))
                check_logits(run)
            for title, check in _CHECKS.items():
                if title not in skipped:
                    with reporting(failed(title)):
                        check(run)
            skipped.append("micro_batches")  # It compiles every step again, so it runs in the first scenario only.


def _listed(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


@contextmanager
def _registered(method: str | type[Method]) -> Iterator[str]:
    """Lets a config name the method for a while."""
    with registry.temporary_registrations():
        yield method_name(method)
