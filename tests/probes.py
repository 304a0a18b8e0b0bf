"""Small methods and plain references, to try the boundary between server and clients."""

from dataclasses import dataclass

import jax
import numpy as np

import c2prompt_jax as c2
from c2prompt_jax import methods
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import WithMemory
from tests.colours import colour_config, colours
from tests.toys import simulate

Linear = methods.find("linear")


@methods.pytree
class HeadLoss(methods.Objective):
    def logits(self, backbone, params, own, batch):
        return methods.apply_head(params, batch.query)

    def terms(self, backbone, params, own, batch):
        logits = self.logits(backbone, params, own, batch)
        return {"cross_entropy": c2.losses.cross_entropy(logits, batch.labels, batch.class_mask)}, None


class Probe(Linear):
    """`linear` under another name, to be subclassed."""

    @dataclass(frozen=True)
    class Settings:
        name: str = "probe"

    def heads(self, state, now):
        return methods.heads_of(state, self.federation, now.task_ids)

    @property
    def recipe(self):
        return methods.Recipe.of(self.federation.train)


def engine_of(method="linear", rule=None, scenario="class_incremental", **changes):
    return simulate(colour_config(method, scenario, **changes), rule, colours())


def clients_of(engine, number=0, memory=None):
    """The clients of a round, and the backend that holds their memory."""
    backend = WithMemory(engine.backend(Journal()), memory or {})
    return methods.Clients(backend, engine.federation, engine.timeline.round(number)), backend


def images_of(engine, client, phase=0):
    """A client's pixels, queries in float64, and real classes."""
    data, backbone = engine.experiment.data, engine.experiment.weights.backbone
    rows = data.plan.holdings[data.plan.holdings_in(phase)[client]].rows
    pixels = data.store.load(rows, data.centre, (8, 8)) / np.float32(255)
    return (
        pixels,
        np.asarray(_queries(backbone, np.resize(pixels, (40, 8, 8, 3))), float)[: len(rows)],
        data.catalogue.labels[rows],
    )


_queries = jax.jit(lambda backbone, pixels: backbone.finish(backbone.embed(pixels), 0))
