"""A user's methods and rule, as they were when `halfway-format-2.tar.xz` was written. They must never be edited."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

import c2prompt_jax as c2
from c2prompt_jax import aggregation, distributions, losses, methods
from c2prompt_jax.methods import Recipe, uploads_of


def class_sums(backbone, own, batch):
    return batch.membership.T @ batch.query


@methods.pytree
class State:
    shift: jax.Array
    heads: dict
    tokens: jax.Array
    visits: jax.Array


@methods.pytree
class Shifted(methods.Objective):
    def logits(self, backbone, params, own, batch):
        return methods.apply_head(params["head"], backbone.finish(batch.hidden + params["prompts"] / own, 7))

    def terms(self, backbone, params, own, batch):
        error = losses.cross_entropy(self.logits(backbone, params, own, batch), batch.labels, batch.class_mask)
        return {"cross_entropy": jnp.asarray(error)}, batch.mask.sum() / 100


@methods.pytree
class ShiftedPredictor(methods.Predictor):
    shift: jax.Array
    classifier: methods.Classifier

    def predict(self, backbone, hidden, query, task):
        return self.classifier(backbone.finish(hidden + self.shift, 7), task)


class Ewc(methods.Method):
    """It has the name of a method that may be built in later, and keeps its clients' values in the state."""

    first_block, label_token_count = 7, 2

    @dataclass(frozen=True)
    class Settings:
        name: str = "ewc"

    def init(self):
        clients, classes, width = self.federation.clients, self.federation.class_mask.shape[1], self.federation.width
        tokens = jnp.zeros((clients, classes, 2, width))
        return State(jnp.zeros(width), methods.initial_heads(self.federation), tokens, jnp.ones(clients))

    def start_phase(self, state, now, clients):
        sums = clients.sum("class sums", class_sums, who=now.joining)
        clients.count_traffic(up=sums[0].nbytes, who=now.joining)
        return replace(state, tokens=jnp.stack([sums, -sums], 2) / 10)

    def train(self, state, now, clients):
        shifts = jnp.tile(state.shift, (self.federation.clients, 1))
        params = {"prompts": shifts, "head": methods.heads_of(state.heads, self.federation, now.task_ids)}
        recipe, tokens = Recipe.of(self.federation.train), methods.LabelTokens(state.tokens, 0.5)
        trained = clients.minimise("training", Shifted(), params, recipe, state.visits, None, tokens)
        return replace(state, visits=state.visits + trained.tally), uploads_of(trained, shifts, self.federation, now)

    def commit(self, state, now, uploads):
        heads = methods.store_heads(state.heads, self.federation, now, uploads)
        return replace(state, shift=methods.store_shared(state.shift, uploads), heads=heads)

    def predictor(self, state, now):
        return ShiftedPredictor(state.shift, methods.Classifier.of(state.heads, self.federation, now))


class Damped(methods.find("c2prompt")):
    @dataclass(frozen=True)
    class Settings(methods.find("c2prompt").Settings):
        name: str = "damped"
        damping: float = 0.9

    def commit(self, state, now, uploads):
        assert self.settings.slots and isinstance(now, methods.Round)
        state = super().commit(state, now, uploads)
        return replace(state, heads=jax.tree.map(lambda leaf: self.settings.damping * leaf, state.heads))


class Nearest(methods.find("ncm")):
    @dataclass(frozen=True)
    class Settings(methods.find("ncm").Settings):
        name: str = "nearest"


def hits(model, batch):
    return ((model.logits(batch).argmax(1) == batch.labels) * batch.mask).sum()


def momentum(uploads, velocity, key):
    weights = uploads.statistics["hits"] + distributions.merge([[[1.0]]], [[[1.0]]], [[1]])[0].sum()
    step = jax.tree.map(jnp.subtract, aggregation.average(uploads, weights), uploads.previous)
    velocity = jax.tree.map(lambda old, new: 0.5 * old + new, velocity, step)
    return jax.tree.map(jnp.add, uploads.previous, velocity), velocity


def at_rest(uploads):
    return jax.tree.map(jnp.zeros_like, uploads.prompts)


RULE = c2.aggregation.Rule(at_rest, momentum, requests={"hits": hits})
