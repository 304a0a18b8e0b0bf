"""A config's `train` section, whose optimiser may be the user's own Optax transformation."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import optax

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.schema import parse_section
from c2prompt_jax.base.settings import OwnOptimizer, TrainSettings
from c2prompt_jax.config.fingerprints import fingerprint_of

_PREFIX = "own-"


def parse_train(values: Mapping[str, Any]) -> TrainSettings:
    given = values["optimizer"]
    is_stored = isinstance(given, str) and given.startswith(_PREFIX)
    if not (is_stored or callable(given) or isinstance(given, optax.GradientTransformation)):
        return parse_section(TrainSettings, values, "train")
    train = parse_section(TrainSettings, {**values, "optimizer": "adam"}, "train")
    own: Any = given if isinstance(given, OwnOptimizer) else OwnOptimizer(given) if is_stored else _wrap(given, train)
    return replace(train, optimizer=own)


def require_optimizer(train: TrainSettings) -> None:
    if isinstance(train.optimizer, OwnOptimizer) and train.optimizer.source is None:
        raise C2PromptError(
            "This run trains with an Optax transformation, of which a stored config has only the fingerprint. "
            "Call run with a config whose train.optimizer is that transformation, and set any origin there."
        )


def _wrap(source: Any, train: TrainSettings) -> OwnOptimizer:
    unusable = ("weight_decay", "momentum", *(() if callable(source) else ("schedule", "warmup")))
    for name in unusable:
        if getattr(train, name) != getattr(TrainSettings, name):
            raise C2PromptError(f"train.{name} cannot change your own train.optimizer. Build it into that instead.")
    wanted = "train.optimizer must be a name, an Optax transformation, or a function from the learning rate to one."
    try:
        made = source(train.learning_rate) if callable(source) else source
    except Exception as error:
        raise C2PromptError(f"{wanted} It raised {type(error).__name__}: {first_line(error)}") from error
    if not isinstance(made, optax.GradientTransformation):
        raise C2PromptError(f"{wanted} It gave a {type(made).__name__}.")
    own = OwnOptimizer(_PREFIX + fingerprint_of(source)[:12])
    own.source = source
    return own
