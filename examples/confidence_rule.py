"""A new rule, in a config file: clients mix with those that share their classes, and trust those whose loss is low.

python launch.py --config=examples/confidence_rule.py --config.aggregator.own=0.9
"""

import jax
import jax.numpy as jnp

import c2prompt_jax as c2


def confidence(uploads, own=0.8, temperature=1.0):
    holds = (uploads.class_counts > 0) * 1.0
    trust = uploads.active * jax.nn.softmax(-uploads.losses / temperature, where=uploads.active)
    alone = jnp.eye(len(trust))
    affinity = holds @ holds.T * trust * (1 - alone)
    total = affinity.sum(1, keepdims=True)
    borrowed = jnp.where(total > 0, affinity / jnp.maximum(total, 1e-30), alone)
    return c2.aggregation.mix(own * alone + (1 - own) * borrowed, uploads.prompts)


def get_config(method="c2prompt"):
    config = c2.get_config("quickstart", method)
    config.aggregator.rule = confidence
    return config
