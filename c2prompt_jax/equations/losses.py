"""Losses, with one value for each example. `classes` is boolean [Y] and marks the logits in use."""

import jax
import jax.numpy as jnp

from c2prompt_jax.base.arrays import Array, shares


def _log_probabilities(logits: Array, classes: Array) -> Array:
    # A finite fill keeps 0 * log(0) at 0, in gradients too.
    return jax.nn.log_softmax(jnp.where(classes, logits, -1e30))


def cross_entropy(logits: Array, labels: Array, classes: Array) -> Array:
    """Eq. 8: logits [B, Y] and labels [B] give [B]."""
    return -jnp.take_along_axis(_log_probabilities(logits, classes), labels[:, None], axis=1)[:, 0]


def distillation(student: Array, teacher: Array, labels: Array, classes: Array, temperature: float) -> Array:
    """Eq. 3: T² KL(teacher ‖ student) over the classes other than the true one. Logits [B, Y] give [B]."""
    others = classes & (jnp.arange(len(classes)) != labels[:, None])
    return divergence(student, teacher, others, temperature)


def divergence(student: Array, teacher: Array, classes: Array, temperature: float) -> Array:
    """T² KL(teacher ‖ student). Logits [B, Y] give [B]."""
    log_student = _log_probabilities(student / temperature, classes)
    log_teacher = _log_probabilities(teacher / temperature, classes)
    return temperature**2 * (jnp.exp(log_teacher) * (log_teacher - log_student)).sum(-1)


def soft_cross_entropy(student: Array, teacher: Array, classes: Array, temperature: float) -> Array:
    """-Σ p_teacher log p_student at a temperature, with no factor of T². Without any class in use it is 0."""
    targets = jnp.exp(_log_probabilities(teacher / temperature, classes)) * classes
    return -(targets * _log_probabilities(student / temperature, classes)).sum(-1)


def distillation_weights(self_relation: Array, mask: Array) -> Array:
    """Weights [B] that sum to 1 over a batch's real examples, and favour classes that resemble other tasks' classes.

    `self_relation` [B] is the largest entry in each example's row of Q.
    """
    return shares(jnp.exp(1 - self_relation) * mask)


def compensation(features: Array, mean: Array, variance: Array) -> Array:
    """Eqs. 7 and 25: the Gaussian negative log-likelihood, less its constant. Three arrays [B, D] give [B]."""
    return 0.5 * (jnp.square(features - mean) / variance).sum(-1)
