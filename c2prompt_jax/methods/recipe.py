"""How clients minimise a loss: the optimiser, its schedule and the number of steps."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.base.errors import unknown
from c2prompt_jax.base.settings import OwnOptimizer, TrainSettings

_NAMES = ("adam", "adamw", "sgd")
_ADAMW_DECAY = 0.01  # PyTorch's default.


@dataclass(frozen=True)
class Optimizer:
    """An optimiser with the options of a config's `train` section, which `docs/configuration.md` explains."""

    optimizer: Any  # A name, an Optax transformation, or a function from a learning rate to one.
    weight_decay: float | None = None
    momentum: float | None = None
    clip_norm: float | None = None
    schedule: str = "constant"
    warmup: float = 0.0
    encoder_factor: float = 1.0  # Multiplies the rate of every part of the params that is not under a key "head".
    epsilon: float = 1e-8  # Of "adam" and "adamw". A gradient far below it gives a step far below the rate.

    @classmethod
    def of(cls, given: Any) -> "Optimizer":
        """From anything that `Recipe.optimizer` may be."""
        chosen = given if isinstance(given, cls) else cls(given)
        if type(chosen.optimizer) is str and chosen.optimizer not in _NAMES:
            raise unknown("optimizer", chosen.optimizer, _NAMES)
        return chosen

    def build(self, peak_rate: Array | float, progress: Callable[[Array], Array]) -> optax.GradientTransformation:
        """`progress` gives the share of the phase that is over before a step."""

        def scheduled(step: Array) -> Array:
            return peak_rate * self.rate_factor(progress(step))

        plain = self._without_clipping(scheduled if self.warmup or self.schedule == "cosine" else peak_rate)
        if self.encoder_factor != 1:
            plain = optax.chain(plain, optax.masked(optax.scale(self.encoder_factor), _all_but_the_head))
        return optax.chain(optax.clip_by_global_norm(self.clip_norm), plain) if self.clip_norm else plain

    def leaf_factors(self, params: PyTree) -> PyTree:
        """What each leaf's learning rate is multiplied by."""
        return jax.tree.map(lambda scaled: self.encoder_factor if scaled else 1.0, _all_but_the_head(params))

    def rate_factor(self, done: Array) -> Array:
        after_warmup = (done - self.warmup) / (1 - self.warmup)
        decayed = (1 + jnp.cos(jnp.pi * after_warmup)) / 2 if self.schedule == "cosine" else 1.0
        return jnp.where(done < self.warmup, done / (self.warmup or 1), decayed)

    def _without_clipping(self, rate: Any) -> optax.GradientTransformation:
        chosen = self.optimizer.source if isinstance(self.optimizer, OwnOptimizer) else self.optimizer
        if not isinstance(chosen, str):
            return chosen(rate) if callable(chosen) else chosen
        first_moment = 0.9 if self.momentum is None else self.momentum
        if chosen == "adamw":
            decay = _ADAMW_DECAY if self.weight_decay is None else self.weight_decay
            return optax.adamw(rate, first_moment, eps=self.epsilon, weight_decay=decay)
        if chosen == "adam":
            plain = optax.adam(rate, first_moment, eps=self.epsilon)
        else:
            plain = optax.sgd(rate, self.momentum or None)
        return optax.chain(optax.add_decayed_weights(self.weight_decay), plain) if self.weight_decay else plain


def _all_but_the_head(params: PyTree) -> PyTree:
    return jax.tree.map_with_path(lambda path, leaf: jax.tree_util.DictKey("head") not in path, params)


class Recipe(NamedTuple):
    """How to minimise. The optimiser starts afresh each time.

    Attributes:
        optimizer: "adam", "adamw" or "sgd"; an Optax transformation, which brings its own learning rate; or a
            function from the learning rate to one, such as `optax.lion`. Make it once, so that it compiles once.
        steps: If given, exactly so many steps take the place of the epochs.
    """

    optimizer: Any
    learning_rate: float
    epochs: int
    steps: int | None = None

    @classmethod
    def of(cls, train: TrainSettings, encoder_rate: float | None = None) -> "Recipe":
        """The recipe of a config's `train` section.

        With `encoder_rate`, the params are a dict, of which only the "head" is trained at `train.learning_rate`.
        """
        given = {
            option.name: getattr(train, option.name) for option in fields(Optimizer) if hasattr(train, option.name)
        }
        options = Optimizer(**given, encoder_factor=1.0 if encoder_rate is None else encoder_rate / train.learning_rate)
        is_plain = options == Optimizer(train.optimizer)
        return cls(train.optimizer if is_plain else options, train.learning_rate, train.epochs)
