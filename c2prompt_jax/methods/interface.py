"""What a method is given, and what it must provide.

A client's part of a task is a *holding*. Where each task has one client, holdings and tasks are numbered alike.
Beyond the letters listed in `arrays`, H counts holdings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar, dataclass_transform

import jax
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.arrays import Array, PyTree, shares
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.settings import TrainSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

Class = TypeVar("Class")


@dataclass_transform(frozen_default=True)
def pytree(cls: type[Class]) -> type[Class]:
    """Makes a frozen dataclass that JAX can map over. Fields with `metadata=STATIC` are part of the program."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


STATIC = {"static": True}


@dataclass(frozen=True)
class Federation:
    """What stays the same for the whole run."""

    seed: int
    train: TrainSettings
    width: int
    depth: int
    clients: int
    phases: int
    class_count: int
    task_classes: np.ndarray  # [T, Y] the real class of each row of a task's head, padded with 0
    class_mask: np.ndarray  # [T, Y] which of those rows have training images
    holding_tasks: np.ndarray  # [H]

    def check_blocks(self, field: str, blocks: tuple[int, ...]) -> None:
        if blocks[-1] >= self.depth:
            raise C2PromptError(f"{field} includes block {blocks[-1]}, but the backbone's are 0 to {self.depth - 1}.")


class Round(NamedTuple):
    """Who is doing what, in one round."""

    number: int
    phase: int
    in_phase: int
    active: np.ndarray  # [K] clients that have a holding
    joining: np.ndarray  # [K] those whose holding starts in this phase
    leaving: np.ndarray  # [K] those whose holding ends with this phase
    task_ids: np.ndarray  # [K] -1 for an inactive client
    holding_ids: np.ndarray  # [K] likewise
    class_counts: np.ndarray  # [K, Y] training images
    started: np.ndarray  # [H] holdings that have started
    new: np.ndarray  # [H] those that start in this phase
    ended: np.ndarray  # [H] those that have ended once this phase is over
    started_tasks: np.ndarray  # [T]


class Batch(NamedTuple):
    """One client's images, as far as the frozen backbone takes them. What a function does not use is not computed."""

    pixels: Array  # [B, H, W, 3] in [0, 1]
    hidden: Array  # [B, S, D] the input of the method's first block
    query: Array  # [B, D] the feature without prompts
    labels: Array  # [B] rows of the task's head
    mask: Array  # [B] False for padding
    class_mask: Array  # [Y]
    targets: Array | None = None  # What the objective's teacher said.

    @property
    def membership(self) -> Array:
        """One-hot labels [B, Y], all zero for padding."""
        return jax.nn.one_hot(self.labels, len(self.class_mask)) * self.mask[:, None]


class Objective(ABC):
    """One client's loss. A subclass is a `pytree` of what all clients share; `own` is what differs between them."""

    @abstractmethod
    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        """Named losses [B], and a tally: any pytree, to be summed over all batches."""

    def weights(self, own: PyTree, labels: Array, mask: Array) -> dict[str, Array]:
        """The weights [B] of any terms that are not a plain mean. This sees the whole batch, never a micro-batch."""
        return {}

    def teach(self, backbone: "Backbone", start: PyTree, own: PyTree, batch: Batch) -> Array | None:
        """Targets [B, ...] from the parameters that training started with. They arrive as `batch.targets`."""
        return None


def mean_weights(mask: Array) -> Array:
    return shares(mask * 1.0)


class Recipe(NamedTuple):
    """How to minimise. The optimiser starts afresh each time."""

    optimizer: str
    learning_rate: float
    epochs: int
    steps: int | None = None  # If given, exactly so many steps take the place of the epochs.

    @classmethod
    def of(cls, train: TrainSettings) -> "Recipe":
        return cls(train.optimizer, train.learning_rate, train.epochs)


class LabelTokens(NamedTuple):
    """Input tokens that a training image takes from its label, on a random share of the steps."""

    tokens: Array  # [K, Y, L, D]
    probability: float


class Trained(NamedTuple):
    params: PyTree
    tally: PyTree
    losses: Array  # [K] the mean over steps


class Clients(Protocol):
    """The engine's two operations, each mapped over clients.

    `own`, `params` and results have the client axis first. `purpose` names the work in logs and seeds its draws.
    `who` [K] picks who takes part, by default the active clients. The others yield zeros and keep their params.
    """

    def sum(
        self,
        purpose: str,
        function: Callable[["Backbone", PyTree, Batch], PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
    ) -> PyTree:
        """Adds up `function(backbone, own, batch)` over each client's training images, or folds it with `combine`.

        `function` is defined at module level, or is a `jax.tree_util.Partial` of one, so that it compiles once.
        """

    def minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        label_tokens: LabelTokens | None = None,
    ) -> Trained:
        """Trains each client's `params` on its images."""

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        """Records the bytes that each client would send to the server, and receive from it."""


class Predictor(ABC):
    """The server's model. A subclass is a `pytree`."""

    @abstractmethod
    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        """Logits [B, Y] of a task's classes or, without a task, [B, C] of the real classes."""


class Method(ABC):
    """Pure functions of a state, which is a pytree of fixed shapes. A round is `train`, `aggregate`, `commit`."""

    first_block: int  # The first block that the method adapts. Those before it run once for all passes.
    label_token_count: int = 0

    @abstractmethod
    def init(self) -> Any: ...

    def start_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        return state

    @abstractmethod
    def train(self, state: Any, now: Round, clients: Clients) -> Uploads: ...

    def aggregate(self, uploads: Uploads) -> tuple[PyTree, dict[str, Array]]:
        """Each client's new prompts, and figures to log. A user's aggregator takes the place of this."""
        return uploads.prompts, {}

    @abstractmethod
    def commit(self, state: Any, now: Round, uploads: Uploads) -> Any:
        """Stores a round's result. `uploads.prompts` are the aggregated ones."""

    def end_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        """Runs after a phase has been tested, if another follows, while its clients still have their images."""
        return state

    @abstractmethod
    def predictor(self, state: Any, now: Round) -> Predictor: ...
