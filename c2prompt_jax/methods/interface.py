"""What a method is given, and what it must provide.

A client's part of a task is a *holding*. Where each task has one client, holdings and tasks are numbered alike.
Beyond the letters listed in `arrays`, H counts holdings.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar, dataclass_transform

import jax
import numpy as np

from c2prompt_jax.aggregation import Uploads, keep_own
from c2prompt_jax.aggregation.interface import Aggregator
from c2prompt_jax.base.arrays import Array, PyTree, shares
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import TrainSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

Class = TypeVar("Class")


@dataclass_transform(frozen_default=True)
def pytree(cls: type[Class]) -> type[Class]:
    """Makes a frozen dataclass that JAX can map over. Fields with `metadata=STATIC` are part of the program."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


STATIC = {"static": True}
TRAINING = "training"  # The purpose of a round's local training.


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
    task_phases: np.ndarray  # [T] the phase in which each task starts
    task_known: bool  # Whether the model is told a test image's task.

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

    def by_task(self, federation: Federation) -> "Round":
        """The same round for a method whose slots belong to tasks: it speaks of tasks where this one has holdings."""

        def any_holding(chosen: np.ndarray) -> np.ndarray:
            return np.isin(np.arange(len(self.started_tasks)), federation.holding_tasks[chosen])

        started = any_holding(self.started)
        new, ended = started & ~any_holding(self.started & ~self.new), started & ~any_holding(~self.ended)
        return self._replace(holding_ids=self.task_ids, started=started, new=new, ended=ended)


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

    def each(self, function: Callable[["Batch"], PyTree]) -> PyTree:
        """Calls `function` on every example as a batch of one, and stacks the results, [B, ...]."""
        examples = jax.tree.map(lambda leaf: leaf[:, None], self._replace(class_mask=None))  # type: ignore[arg-type]
        return jax.vmap(lambda one: function(one._replace(class_mask=self.class_mask)))(examples)


class Objective(ABC):
    """One client's loss. A subclass is a `pytree` of what all clients share; `own` is what differs between them."""

    @abstractmethod
    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        """Named losses [B], and a tally: any pytree, to be summed over all batches."""

    def weights(self, own: PyTree, labels: Array, mask: Array) -> dict[str, Array]:
        """The weights [B] of any terms that are not a plain mean. This sees the whole batch, never a micro-batch."""
        return {}

    def combine(self, own: PyTree, totals: dict[str, Array]) -> dict[str, Array] | None:
        """The losses to add up, if they are not simply `totals`, which are the terms' weighted sums over a batch."""
        return None

    def logits(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> Array:
        """[B, Y], for the rules that ask a client about its model."""
        raise C2PromptError(f"This rule needs a model's logits, but {type(self).__name__} defines no `logits`.")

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
    """The engine's operations, each mapped over clients.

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
        arriving: bool = False,
    ) -> PyTree:
        """Adds up `function(backbone, own, batch)` over each client's training images, or folds it with `combine`.

        `function` is defined at module level, or is a `jax.tree_util.Partial` of one, so that it compiles once.
        `arriving` leaves out images that an earlier task of the client had too, as the central client's do.
        """

    def pool(
        self,
        purpose: str,
        function: Callable[["Backbone", PyTree, Batch], PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
    ) -> PyTree:
        """Adds up `function` over the images that arrive in this phase, of all joining clients together, in float64.

        The result has no client axis, and is never held for more than one client on a device.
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
        """Trains each client's `params` on its images.

        Once a round, a method calls this for the purpose "training", with a dict of `prompts` and `head`. That call
        is the one that a rule's requests and penalties, simulated faults and recordings apply to.
        """

    def count_traffic(self, up: int = 0, down: int = 0, who: np.ndarray | None = None) -> None:
        """Records the bytes that each client would send to the server, and receive from it."""


class Predictor(ABC):
    """The server's model. A subclass is a `pytree`."""

    @abstractmethod
    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        """Logits [B, Y] of a task's classes or, without a task, [B, C] of the real classes."""


class Method(ABC):
    """Pure functions of a state, which is a pytree of fixed shapes. A round is `train`, a rule, and `commit`."""

    Settings: ClassVar[type[Any]]  # A frozen dataclass of the config's `method` fields, the first being `name`.
    task_free_defaults: ClassVar[Mapping[str, Any]] = {}  # Config fields, for scenarios that do not give the task.
    trains: ClassVar[bool] = True  # If not, it has no use for `train.*`, and sees each image as its test view.
    trains_heads: bool = True  # If not, the `head` that it trains is empty.
    first_block: int = 0  # The first block that the method adapts. Those before it run once for all passes.
    label_token_count: int = 0
    aggregator: Aggregator = keep_own()  # A user's takes the place of this.

    def __init__(self, settings: Any, federation: Federation) -> None:
        self.refuse_conflicts(settings)
        self.settings, self.federation = settings, federation

    @classmethod  # noqa: B027
    def refuse_conflicts(cls, settings: Any) -> None:
        """Raises a `C2PromptError` if fields contradict each other. A sweep asks before its first run."""

    @abstractmethod
    def init(self) -> Any:
        """The state before the first round."""

    def start_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        """Runs before a phase's first round."""
        return state

    @abstractmethod
    def train(self, state: Any, now: Round, clients: Clients) -> tuple[Any, Uploads]:
        """The state, changed only in what clients keep to themselves, and what they send."""

    @abstractmethod
    def commit(self, state: Any, now: Round, uploads: Uploads) -> Any:
        """Stores the active clients' aggregated prompts and heads, and makes any update of the server's own."""

    def end_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        """Runs after a phase has been tested, if another follows, while its clients still have their images."""
        return state

    @abstractmethod
    def predictor(self, state: Any, now: Round) -> Predictor:
        """The model to test."""

    def matrices(self, state: Any) -> dict[str, Array]:
        """Any that a report should draw, by name."""
        return {}
