import jax
import jax.numpy as jnp
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax import aggregation as rules
from c2prompt_jax.aggregation.built_in import BY_NAME

SOUND = {name: make() for name, make in BY_NAME.items()} | {
    "class_aware with options": rules.class_aware(1.0, "none", 2, "P"),
    "chain": rules.chain(rules.clip(0.5), rules.quantise(4, stochastic=False), rules.fedadam()),
    "noise": rules.add_noise(0.1),
    "blend": rules.blend(rules.fisher()),
    "schedule": rules.schedule({0: rules.fedprox(), 1: rules.fedavgm()}),
    "with_heads": rules.with_heads(rules.krum()),
    "class sums": rules.ask(rules.keep_own(), sums=rules.class_sums),
}


@pytest.mark.parametrize("name", SOUND)
def test_it_passes_every_built_in(name):
    assert c2.testing.check_aggregator(SOUND[name], equivariant=name not in ("noise", "quantise")) is None


def each(function):
    return lambda uploads: jax.tree.map(lambda leaf: function(leaf, uploads), uploads.prompts)


def remembering(init, remember):
    return rules.Rule(lambda uploads: init, lambda uploads, state, key: (uploads.prompts, remember(uploads, state)))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (each(lambda leaf, uploads: leaf.mean(0)), "must return the shapes of uploads.prompts"),
        (lambda uploads: {"P": uploads.prompts["P"]}, "must return the shapes"),
        (lambda uploads: None, "must return the shapes"),
        (each(lambda leaf, uploads: leaf.astype(jnp.bfloat16)), "Cast back"),
        (each(lambda leaf, uploads: jnp.log(leaf)), "With all clients: the rule's result is not finite"),
        (each(lambda leaf, uploads: leaf / (2 - uploads.round)), "not finite in round 2"),
        (each(lambda leaf, uploads: np.asarray(leaf)), "use jax.numpy"),
        (each(lambda leaf, uploads: leaf if uploads.round else -leaf), "jnp.where in the place of `if`"),
        (each(lambda leaf, uploads: leaf - leaf[uploads.active].mean(0)), "boolean index"),
        (lambda uploads: rules.mix(np.eye(5), uploads.prompts), "With one client.*Do not assume"),
        (each(lambda leaf, uploads: leaf / (len(leaf) - 1)), "With one client.*not finite"),
        (each(lambda leaf, uploads: leaf / (uploads.active.sum() - 1 + (len(leaf) == 1))), "one active client"),
        (each(lambda leaf, uploads: (leaf.T / uploads.class_counts.sum(1)).T), "without data.*Guard any division"),
        (each(lambda leaf, uploads: leaf - leaf.mean(0)), "inactive client's uploads.prompts"),
        (each(lambda leaf, uploads: leaf / uploads.class_counts.sum()), "inactive client's uploads.class_counts"),
        (lambda uploads: rules.average(uploads, 1 / (uploads.losses.mean() + uploads.losses)), "uploads.losses"),
        (remembering(0.0, lambda uploads, state: uploads.losses.max()), "uploads.losses.*the rule's state"),
        (remembering(0.0, lambda uploads, state: uploads.losses), "shapes of the state that init gave"),
        (remembering(0, lambda uploads, state: state + 0.5), "Start from 0.0"),
        (remembering(jax.random.key(0), lambda uploads, state: state), "random key"),
        (rules.Rule(lambda uploads: None, lambda uploads, state, key: uploads.prompts), r"return \(prompts, state\)"),
        (rules.ask(rules.keep_own(), total=lambda model, batch: batch.query.sum()), "Weigh by batch.mask"),
        (rules.penalise(large=lambda model, batch: model.prompts["P"]), "must be a scalar"),
        (lambda uploads: rules.average(uploads, jnp.arange(len(uploads.active))), "order of the clients"),
        (
            rules.penalise(norm=lambda model, batch: jnp.linalg.norm(model.prompts["P"] - model.previous["P"])),
            "Square a norm",
        ),
        (rules.schedule({0: rules.fedavg(), 9: each(lambda leaf, uploads: leaf - leaf.mean(0))}), "inactive"),
        ("fedavg", "must be a function"),
    ],
)
def test_it_fails_a_broken_rule_and_says_why(rule, message):
    with pytest.raises(c2.C2PromptError, match=message):
        c2.testing.check_aggregator(rule, equivariant=True)
