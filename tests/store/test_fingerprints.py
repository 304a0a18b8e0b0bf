"""An edited aggregator is another experiment, and an unchanged one is not."""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax import aggregation, get_config
from c2prompt_jax.config.fingerprints import describe_rule
from c2prompt_jax.methods import find


def scaled(factor):
    return lambda uploads: factor * uploads


class Plain:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, uploads):
        return self.factor * uploads


@dataclass(slots=True)
class Slotted:
    factor: float

    def __call__(self, uploads):
        return self.factor * uploads


class Named(NamedTuple):
    factor: float

    def __call__(self, uploads):
        return self.factor * uploads


def rules():
    values = [np.ones, jax.random.key, range, Enum("Mode", "A B"), lambda number: ConfigDict({"tau": number})]
    makers = [scaled, Plain, Slotted, Named, partial(partial, np.multiply), lambda number: jax.jit(scaled(-number))]
    return [
        *(make(number) for make in makers for number in (1, 2)),
        *(scaled(value(number)) for value in values for number in (1, 2)),
        *(lambda uploads: uploads + 1, lambda uploads: uploads + 2, lambda uploads: uploads - 2),
    ]


def test_source_and_settings_decide_the_fingerprint():
    fingerprints = [describe_rule(rule)["fingerprint"] for rule in rules()]
    assert len(set(fingerprints)) == len(fingerprints)
    assert [describe_rule(rule)["fingerprint"] for rule in rules()] == fingerprints


def test_only_the_globals_that_a_rule_uses_count():
    notebook = {"TAU": 0.1}
    exec("def rule(uploads):\n    return uploads.losses / TAU", notebook)
    before = describe_rule(notebook["rule"])
    notebook["losses"] = [1.0]
    assert describe_rule(notebook["rule"]) == before
    notebook["TAU"] = 0.2
    assert describe_rule(notebook["rule"]) != before


def released_rule(uploads):
    weights = aggregation.class_aware_weights(jnp.clip(uploads.class_counts, 0, 1), 0.5)
    return jax.tree.map(jnp.asarray, aggregation.mix(weights, uploads.prompts))


def test_a_rule_keeps_the_fingerprint_that_format_1_stored():
    assert (
        describe_rule(released_rule)["fingerprint"]
        == "e44bfe15f18a3d24057f4dbd0e8df82d54d596f33ee12ffb4bfd6e8f60ba56ac"
    )


def test_all_of_a_methods_class_counts():
    def variant(rule, size):
        class Mine(find("linear")):
            aggregator = rule

            @property
            def size(self):
                return size

        return describe_rule(Mine)["fingerprint"]

    first, *others = (
        variant(aggregation.fedavg(), 1),
        variant(aggregation.median(), 1),
        variant(aggregation.fedavg(), 2),
    )
    assert variant(aggregation.fedavg(), 1) == first not in others


def test_a_file_beside_a_config_is_read_afresh(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import c2prompt_jax as c2, beside\ndef get_config():\n    config = c2.base_config()\n"
        "    config.aggregator.rule = beside.rule\n    return config\n"
    )
    for answer in (1, 22):
        (tmp_path / "beside.py").write_text(f"def rule(uploads):\n    return {answer}\n")
        assert get_config(tmp_path / "mine.py").aggregator.rule(None) == answer
