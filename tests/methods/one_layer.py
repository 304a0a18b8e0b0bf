"""An encoder of one layer, and a batch for it, so that PyTorch can compute a method's loss from its definition."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import einsum
from c2prompt_jax.methods import Batch, pytree
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.exemplars import Exemplars

IMAGES, WIDTH, CLASSES = 7, 12, 8
OLD, CURRENT = [0, 2, 5], [1, 3, 6]  # Of the real classes. Two more have not been seen.


@pytree
class OneLayer(Encoder):
    """Images are 2 × 2 pixels, and their queries are those 12 values."""

    def init(self, federation, *position):
        raise NotImplementedError

    def features(self, backbone, params, inputs, query):
        return jnp.tanh(einsum("bi,io->bo", query, params.reshape(WIDTH, WIDTH)))

    def of_pixels(self, backbone, params, pixels, query=None):
        return self.features(backbone, params, None, pixels.reshape(-1, WIDTH) if query is None else query)


ENCODER = OneLayer(())


def normal(random, *shape):
    return random.normal(size=shape).astype(np.float32)


def draw_model(random):
    head = {"weight": normal(random, CLASSES, WIDTH) / 2, "bias": normal(random, CLASSES)}
    return {"encoder": normal(random, WIDTH, WIDTH) / 3, "head": head}


def draw_batch(random):
    """The task's head has a fourth row, which is padding."""
    labels, mask = random.integers(0, 3, IMAGES), np.ones(IMAGES, bool)
    batch = Batch(None, None, normal(random, IMAGES, WIDTH), labels, mask, np.arange(4) < 3)
    keys = jax.random.split(jax.random.key(int(random.integers(100))), IMAGES)
    return jax.tree.map(jnp.asarray, batch._replace(classes=np.array([*CURRENT, 0]), keys=keys))


def draw_exemplars(random):
    exemplars = Exemplars(None, normal(random, 6, WIDTH), np.resize(OLD, 6), np.zeros(6, np.float32))
    return jax.tree.map(jnp.asarray, replace(exemplars, priorities=np.where(np.arange(6) < 5, 0, np.inf)))


def marks(classes):
    return jnp.isin(jnp.arange(CLASSES), jnp.array(classes, int))


@jax.jit
@jax.value_and_grad
def loss_and_gradient(params, objective, own, batch):
    batch = batch._replace(targets=objective.teach(None, params, own, batch))
    totals = jax.tree.map(jnp.mean, objective.terms(None, params, own, batch)[0])
    return sum((objective.combine(own, totals) or totals).values())
