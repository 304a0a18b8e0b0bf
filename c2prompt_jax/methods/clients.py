"""The clients as a method sees them. Each operation makes one request of a backend."""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import Array, PyTree, for_each, take
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import Keep, Memory, unmarked
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.recipe import Optimizer, Recipe
from c2prompt_jax.methods.requests import (
    TRAINING,
    Backend,
    InputVariant,
    Map,
    Mapped,
    Minimise,
    Pool,
    Request,
    Send,
    Sum,
    Trained,
    as_pytree,
)
from c2prompt_jax.scenarios.repeats import Repeats
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

OnBatch = Callable[["Backbone", PyTree, Batch], PyTree]


class LabelTokens(NamedTuple):
    """Input tokens that a training image takes from its label, on a random share of the steps."""

    tokens: Array | Memory  # [K, Y, L, D]
    probability: float


def _encode_with_tokens(backbone: "Backbone", pixels: Array, labels: Array, tokens: Array, stop: int) -> Array:
    return backbone.encode(pixels, stop, take(tokens, labels))


_WITH_TOKENS = InputVariant("with tokens", _encode_with_tokens)


class Clients:
    """Runs functions on the clients' images.

    `own`, `params` and results have the client axis first. `purpose` names the work in logs and seeds its draws.
    `who` [K] picks who takes part, by default the active clients that have labels. The others yield zeros and keep
    their params.
    `keep` names an entry of the clients' memory, in which the result stays instead of being sent, or is a `Keep`.

    Attributes:
        answered: Boolean [K], the clients whose answers to the latest operation arrived.
    """

    def __init__(self, backend: Backend, federation: Federation, now: Round) -> None:
        self._backend, self._federation, self._now = backend, federation, now
        self._unlabelled = np.array(now.unlabelled)
        self._trainings = count()
        self.answered = np.zeros(federation.clients, bool)

    @property
    def repeats(self) -> Repeats:
        """How far these clients share images, which their pooled sums then hold more than once."""
        return self._federation.repeats

    def sum(
        self,
        purpose: str,
        function: OnBatch,
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
        arriving: bool = False,
        *,
        augment: bool = True,
        keep: str | Keep | None = None,
    ) -> PyTree:
        """Adds up `function(backbone, own, batch)` over each client's training images, or folds it with `combine`.

        `function` is defined at module level, or is a `jax.tree_util.Partial` of one, so that it compiles once.
        `arriving` leaves out images that an earlier task of the client had too, as the central client's do.
        Without `augment`, images are neither flipped nor cropped at random.
        """
        options = {"function": as_pytree(function), "combine": combine, "arriving": arriving, "augment": augment}
        return self._ask(Sum, purpose, who, own=own, keep=_as_keep(keep, _keep_result), **options)

    def compute(
        self,
        purpose: str,
        function: Callable[["Backbone", PyTree], PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
    ) -> PyTree:
        """Each client's `function(backbone, own)`, which reads none of its images."""
        on_batch = Partial(_without_batch, as_pytree(function))
        return self._ask(Sum, purpose, who, own=own, function=on_batch, combine=_latest, once=True)

    def pool(
        self,
        purpose: str,
        function: OnBatch,
        own: PyTree = None,
        who: np.ndarray | None = None,
        *,
        augment: bool = True,
    ) -> PyTree:
        """Adds up `function` over the images that arrive in this phase, of all joining clients together, in float64.

        The result has no client axis, and is never held for more than one client on a device.
        """
        who = self._now.joining & ~self._now.unlabelled if who is None else who
        return self._ask(Pool, purpose, who, own=own, function=as_pytree(function), arriving=True, augment=augment)

    def map(
        self,
        purpose: str,
        function: OnBatch,
        own: PyTree = None,
        who: np.ndarray | None = None,
        *,
        augment: bool = True,
        keep: Keep | None = None,
        arriving: bool = False,
    ) -> Mapped:
        """The results [B, ...] of `function` for each of a client's images, always in the same order."""
        options = {"function": as_pytree(function), "augment": augment, "arriving": arriving}
        mapped: Mapped = self._ask(Map, purpose, who, own=own, keep=_as_keep(keep, _keep_result), **options)
        return mapped

    def minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        label_tokens: LabelTokens | None = None,
        *,
        views: int = 0,
        keep: str | Keep | None = None,
        summarise: bool = False,
    ) -> Trained:
        """Trains each client's `params`, any pytree, on its images. `views` asks for so many in `batch.views`.

        `keep` as a name stores the part of the params that started as `Memory(name)`, or else all of them.
        With `summarise`, the tally is the sum of `objective.summarise` over a further pass with the trained params.
        A rule's requests and penalties, simulated faults and recordings apply to the purpose "training".
        """
        options: dict[str, Any] = {"views": views, "summarise": summarise}
        options["keep"] = _as_keep(keep, _KeepParams.of(params, keep))
        if label_tokens is not None:
            tokens, probability = label_tokens
            options |= {"variant": _WITH_TOKENS, "variant_values": tokens, "variant_share": probability}
        return self._minimise(purpose, objective, params, recipe, own, who, **options)

    def average(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        *,
        weights: np.ndarray | None = None,
        views: int = 0,
        summarise: bool = False,
    ) -> Trained:
        """Like `minimise`, for a model that is too large to hold for every client.

        `params` have no client axis, and come back as the mean of the trained copies, by `weights` [K] or else by
        the clients' images. Each copy is added as it arrives, so no aggregation rule can see them.
        """
        weights = np.asarray(self._now.class_counts.sum(1) if weights is None else weights, float)
        copies = for_each(self._federation.clients, params)
        options = {"views": views, "summarise": summarise, "update_weights": weights}
        trained = self._minimise(purpose, objective, copies, recipe, own, who, **options)
        total = float(weights[self.answered].sum()) or 1.0
        return trained._replace(params=jax.tree.map(lambda old, change: old + change / total, params, trained.params))

    def merge(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        weigh: Callable[[PyTree, PyTree], PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
    ) -> Trained:
        """Like `average`, where a client's weight is its summary, such as its Fisher information.

        As each client arrives, the server adds `weigh(summary, update)`, in the shapes of `params`, to one total and
        the summary to another. These come back as the `params` and the `tally`, for the method to divide.
        """
        count = self._federation.clients
        options = {"summarise": True, "update_weights": np.ones(count), "weigh": weigh}
        return self._minimise(purpose, objective, for_each(count, params), recipe, own, who, **options)

    def remember(self, keep: str | Keep, values: PyTree, who: np.ndarray | None = None) -> None:
        """Stores `values` in the clients' memory. They have the client axis first, or are another `Memory`."""
        self._ask(Send, "memory", who, own=values, keep=_as_keep(keep, _keep_result))

    def send(self, values: PyTree, who: np.ndarray | None = None) -> None:
        """Sends every client the same `values`, such as a model that the server has solved."""
        self._ask(Send, "delivery", who, shared=values)

    def without_labels(self, who: np.ndarray | None = None) -> "Clients":
        """The same clients, with the labels of `who` [K], or of all, withheld from every batch."""
        withheld = copy(self)
        withheld._unlabelled = self._unlabelled | (True if who is None else np.asarray(who, bool))
        return withheld

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        """Does nothing, since traffic is measured from requests and replies. Older methods still call it."""

    def _minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree,
        who: np.ndarray | None,
        **options: Any,
    ) -> Trained:
        earlier = next(self._trainings) if purpose == TRAINING else 0
        rounds, done = self._federation.rounds_per_phase, self._now.in_phase
        trained: Trained = self._ask(
            Minimise,
            purpose,
            who,
            own=own,
            objective=objective,
            params=params,
            recipe=recipe._replace(optimizer=Optimizer.of(recipe.optimizer)),
            seed_label=f"{purpose} {earlier + 1}" if earlier else purpose,
            phase_span=(done / rounds, (done + 1) / rounds),
            **options,
        )
        return trained

    def _ask(self, kind: type[Request], purpose: str, who: np.ndarray | None, **fields: Any) -> PyTree:
        who = self._now.active & (~self._now.unlabelled if who is None else np.asarray(who, bool))
        reply = self._backend.answer(
            kind(purpose=purpose, now=self._now, who=who, unlabelled=self._unlabelled, **fields)
        )
        self.answered = reply.answered
        return unmarked(reply.values)


def _without_batch(function: Callable[..., PyTree], backbone: "Backbone", own: PyTree, batch: Batch) -> PyTree:
    return function(backbone, own)


def _latest(earlier: PyTree, later: PyTree) -> PyTree:
    return later


def _as_keep(keep: str | Keep | None, update: Callable[..., tuple[PyTree, Any]]) -> Keep | None:
    return Keep(keep, update) if isinstance(keep, str) else keep


def _keep_result(entry: PyTree, result: PyTree) -> tuple[PyTree, None]:
    return result, None


@dataclass(frozen=True)
class _KeepParams:
    structure: Any  # Of the params, down to the part that stays with the client.
    position: int  # Of that part among the leaves.

    @classmethod
    def of(cls, params: PyTree, name: Any) -> "_KeepParams":
        leaves, structure = jax.tree.flatten(params)
        found = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Memory) and leaf.name == name]
        return cls(structure, found[0]) if found else cls(jax.tree.structure(0), 0)

    def __call__(self, entry: PyTree, trained: Trained) -> tuple[PyTree, Trained]:
        parts = self.structure.flatten_up_to(trained.params)
        kept, parts[self.position] = parts[self.position], None
        return kept, trained._replace(params=self.structure.unflatten(parts))
