"""A small, sound method to vary, and ways to put it through `check_method`."""

import inspect
from dataclasses import dataclass

import jax
import pytest

import c2prompt_jax as c2
from c2prompt_jax import methods
from c2prompt_jax.testing import check_method


def cross_entropy(head, features, batch):
    return c2.losses.cross_entropy(methods.apply_head(head, features)[:, batch.classes], batch.labels, batch.class_mask)


@methods.pytree
class Loss(methods.Objective):
    def terms(self, backbone, params, own, batch):
        return {"cross_entropy": cross_entropy(params, batch.query, batch)}, None


@methods.pytree
class Logits(methods.Predictor):
    head: dict
    task_classes: jax.Array

    def predict(self, backbone, hidden, query, task):
        return self.of(query, task)

    def of(self, features, task):
        logits = methods.apply_head(self.head, features)
        return logits if task is None else logits[:, self.task_classes[task]]


class Head(methods.Method):
    """Sound: FedAvg of one head over all classes."""

    objective, model = Loss(), Logits

    @dataclass(frozen=True)
    class Settings:
        name: str = "head"
        block: int = 11

    def init(self):
        self.federation.check_blocks("method.block", (self.settings.block,))
        return methods.initial_class_head(self.federation)

    def train(self, head, now, clients):
        return head, methods.train_copies(self.objective, head, self.federation, now, clients)[0]

    def commit(self, head, now, uploads):
        return methods.store_shared(head, uploads)

    def predictor(self, head, now):
        return self.model(head, self.federation.task_classes)


def head_with(**parts):
    return type("Variant", (Head,), parts)


def check(method, only=None, **options):
    """On one scenario, and with `only` that check beside the shapes."""
    names = "resuming export batch_independence padding micro_batches rows empty_client dropout sites learning"
    skip = [name for name in names.split() if only not in (None, name)]
    return check_method(method, scenarios="class_incremental", skip=skip, **options)


def place(function):
    return f"line {inspect.getsourcelines(function)[1]} of {inspect.getsourcefile(function)}"


def assert_fails(method, title, *phrases):
    with pytest.raises(c2.C2PromptError) as caught:
        check(method, only=title)
    for phrase in (f"failed the {title} check, in the class_incremental scenario", *phrases):
        assert phrase in str(caught.value)
