"""A user's file with a rule and methods, of which some do not keep to the boundary."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import optax

import c2prompt_jax as c2
from c2prompt_jax.methods.frozen.linear import HeadObjective
from c2prompt_jax.methods.frozen.linear import build as Linear  # noqa: N812
from c2prompt_jax.methods.parts.heads import heads_of
from tests.sites import config as shared


def by_hits():
    """It reaches into the clients with closures, which a site has from its own copy of the rule."""
    strength = 0.3

    def hits(model, batch):
        return (jax.nn.softmax(model.logits(batch))[jnp.arange(len(batch.mask)), batch.labels] * batch.mask).sum()

    def decay(model, batch):
        return strength * sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(model.prompts))

    weighted = c2.aggregation.ask(
        lambda uploads: c2.aggregation.average(uploads, uploads.statistics["hits"]), hits=hits
    )
    return c2.aggregation.chain(c2.aggregation.penalise(decay=decay), weighted)


def _brightness(backbone, own, batch):
    return (batch.pixels.mean((1, 2, 3)) * batch.mask).sum()


def _pixels(backbone, own, batch):
    return batch.pixels


@dataclass(frozen=True)
class Settings:
    name: str = "mine"
    asks: str = "by_name"


@c2.methods.register
class Mine(Linear):
    Settings = Settings

    def __init__(self, settings, federation):
        super().__init__(settings, federation)
        self.recipe = c2.methods.Recipe(optax.chain(optax.clip(0.5), optax.sgd(0.1)), 0.1, 1)

    def start_phase(self, state, now, clients):
        if self.settings.asks == "closure":
            clients.sum("count", lambda backbone, own, batch: batch.mask.sum())
        elif self.settings.asks == "images":
            clients.map("pixels", _pixels)
        else:
            clients.sum("brightness", _brightness, combine=jnp.maximum)
            clients.minimise("warm-up", HeadObjective(), heads_of(state, self.federation, now.task_ids), self.recipe)
        return state


def get_config(method="mine", scenario="overlapping"):
    config = shared.get_config(method, scenario)
    if method != "mine":
        config.aggregator.rule = by_hits
    return config
