"""An edited aggregator is another experiment, and an unchanged one is not."""

from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from c2prompt_jax.engine.fingerprints import describe_rule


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
