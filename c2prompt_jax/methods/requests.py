"""The boundary between server and clients: requests and replies, which are plain data, and the backend between."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.base.arrays import STATIC, Array, PyTree, pytree, take
from c2prompt_jax.methods.markers import Keep, unmarked
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.scenarios.rounds import Round

TRAINING = "training"  # The purpose of a round's local training.


@dataclass(frozen=True, kw_only=True, eq=False)
class Request:
    """Work for the clients that `who` marks. `purpose` names it in logs and seeds its draws."""

    SHARED: ClassVar[tuple[str, ...]] = ()  # The fields whose arrays every client is sent.
    BY_CLIENT: ClassVar[tuple[str, ...]] = ("own",)  # The fields whose arrays have the client axis first.

    purpose: str
    now: Round
    who: np.ndarray  # [K]
    unlabelled: np.ndarray  # [K] clients that must not read their labels
    own: PyTree = None
    keep: Keep | None = None

    def values(self, names: tuple[str, ...]) -> dict[str, PyTree]:
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True, kw_only=True, eq=False)
class OverImages(Request):
    """One pass of `function(backbone, own, batch)` over each client's training images."""

    SHARED = ("function",)

    function: Partial
    arriving: bool = False  # Whether to leave out images that the client already had in an earlier task.
    augment: bool = True
    once: bool = False  # Whether it is called only once, on a batch that it ignores.


@dataclass(frozen=True, kw_only=True, eq=False)
class Sum(OverImages):
    """The reply has each client's total, [K, ...]."""

    combine: Callable[[PyTree, PyTree], PyTree] | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool(OverImages):
    """The reply has one total for all clients, in float64."""

    limit: Callable[[PyTree], PyTree] | None = None  # Runs on the server, on each client's total as it arrives.


@dataclass(frozen=True, kw_only=True, eq=False)
class Map(OverImages):
    """The reply is a `Mapped`."""


@pytree
class InputVariant:
    """Another way to make `batch.hidden`: `encode(backbone, pixels, labels, a client's values, first block)`."""

    name: str = field(metadata=STATIC)
    encode: Callable[..., Array] = field(metadata=STATIC)


@dataclass(frozen=True, kw_only=True, eq=False)
class Minimise(Request):
    """The reply is a `Trained`. With `update_weights`, its params are one weighted sum of the clients' updates.

    With `weigh` too, each term of that sum is `weigh(tally, weighted update)`, and the tallies are added up as well.
    """

    SHARED = ("objective",)
    BY_CLIENT = ("own", "params", "variant_values")

    objective: Objective
    params: PyTree
    recipe: Recipe
    seed_label: str  # Seeds the batches in the place of `purpose`.
    phase_span: tuple[float, float] = (0.0, 1.0)  # The part of the learning rate's schedule that these steps cover.
    views: int = 0
    variant: InputVariant | None = None
    variant_values: PyTree = None
    variant_share: float = 0.0  # Of the steps, drawn at random.
    update_weights: np.ndarray | None = None  # [K]
    weigh: Callable[[PyTree, PyTree], PyTree] | None = None  # Runs on the server, as each client's answer arrives.
    summarise: bool = False  # Whether the objective's summary of the trained model takes the place of the tally.

    @property
    def summed_fields(self) -> tuple[str, ...]:
        """Those of the reply that have no client axis."""
        return () if self.update_weights is None else ("params", "tally") if self.weigh else ("params",)

    def map_client_rows(self, change: Callable[[PyTree], PyTree], reply: "Trained") -> "Trained":
        """Changes the fields of a reply that do have one."""
        return Trained(
            *(part if name in self.summed_fields else change(part) for name, part in reply._asdict().items())
        )

    def weighted_update(self, client: int, params: PyTree, tally: PyTree) -> PyTree:
        """One client's term of the sum, from what it trained."""
        assert self.update_weights is not None
        weight, start = float(self.update_weights[client]), take(self.params, client)
        update = jax.tree.map(lambda after, before: weight * (after - np.asarray(before)), params, start)
        return jax.device_get(self.weigh(unmarked(tally), update)) if self.weigh else update

    def summary_pass(self) -> Sum:
        """The pass that `summarise` asks for. Its `own` has the starting parameters, for the trained ones' shapes."""
        asked = self.values(("now", "who", "unlabelled"))
        function = Partial(_summarise, self.objective)
        return Sum(purpose=f"{self.purpose} summary", function=function, own=(self.params, self.own), **asked)


def _summarise(objective: Objective, backbone: Any, own: tuple[PyTree, PyTree], batch: Batch) -> PyTree:
    return objective.summarise(backbone, *own, batch)


@dataclass(frozen=True, kw_only=True, eq=False)
class Send(Request):
    """Delivers values, which `keep` may store. No image is read, and the reply is empty."""

    SHARED = ("shared",)

    shared: PyTree = None


@dataclass(frozen=True, kw_only=True, eq=False)
class Evaluate(Request):
    """Tests trained models. The reply is an `inference.scores.Evaluation`."""

    models: list[Any]
    task_free: bool
    personal: Any = None  # A predictor that reads each client's memory.
    split: str | None = None  # With None, every split is tested.
    detects: bool = False  # Whether to score how well unknown images are told from known ones.
    known_share: float | None = None  # If given, thresholds are set that so many validation images stay under.


class Trained(NamedTuple):
    """What `Clients.minimise` returns: the trained values, and the objective's tally summed over the steps."""

    params: PyTree
    tally: PyTree
    losses: Array  # [K] the mean over steps


class Mapped(NamedTuple):
    """What `Clients.map` returns: a value for each image of each client, and which of them are not padding."""

    values: PyTree  # [K, image, ...], padded with zeros
    mask: Array  # [K, image]


class Reply(NamedTuple):
    values: PyTree
    answered: np.ndarray  # [K] the clients whose answers arrived
    statistics: dict[str, PyTree] | None = None  # Their answers to a rule's requests, after local training.
    exchanged: PyTree = None  # [K, ...] what they send a rule besides. Each was sent as much.


class Backend(Protocol):
    """Whatever answers requests: simulated clients, a stand-in for them, or a wrapper around another backend."""

    def answer(self, request: Request) -> Reply: ...


def is_training(request: Request) -> bool:
    return isinstance(request, Minimise) and request.purpose == TRAINING


def is_averaged(request: Request) -> bool:
    return isinstance(request, Minimise) and request.update_weights is not None


def as_pytree(function: Callable[..., PyTree]) -> Partial:
    return function if isinstance(function, Partial) else Partial(function)
