"""What a method must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from c2prompt_jax.aggregation import Uploads, keep_own
from c2prompt_jax.aggregation.interface import Aggregator, prompts_and_head
from c2prompt_jax.base.arrays import Array, PyTree, count_values
from c2prompt_jax.equations.drift import Drift
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.feature_statistics import GatheredStatistics
from c2prompt_jax.methods.predictor import Predictor
from c2prompt_jax.scenarios.rounds import Round


class Method(ABC):
    """The server's program, as pure functions of a state, which is a pytree of fixed shapes.

    A round is `train`, an aggregation rule, and `commit`.
    """

    Settings: ClassVar[type[Any]]  # A frozen dataclass of the config's `method` fields, the first being `name`.
    config_defaults: ClassVar[Mapping[str, Any]] = {}  # Of other config fields, such as "train.learning_rate".
    task_free_defaults: ClassVar[Mapping[str, Any]] = {}  # Likewise, for scenarios that do not give the task.
    trains: ClassVar[bool] = True  # If not, it has no use for `train.*`, and sees each image as its test view.
    has_client_models: ClassVar[bool] = False  # If so, the server has no model, and `client_predictor` is tested.
    private_statistics: ClassVar[tuple[str, ...]] = ()  # What a private run releases to it, in the place of updates.
    private_form: ClassVar["type[Method] | None"] = None  # The method that takes its place in a private run.
    trains_heads: bool = True  # If not, the `head` that it trains is empty.
    weighs_clients_itself: bool = False  # If so, a rule may change each upload, and may not mix them.
    first_block: int = 0  # The first block that the method adapts. Those before it run once for all passes.
    label_token_count: int = 0
    aggregator: Aggregator = keep_own()  # A user's rule takes the place of this.

    def __init__(self, settings: Any, federation: Federation) -> None:
        self.refuse_conflicts(settings)
        self.settings, self.federation = settings, federation

    @classmethod  # noqa: B027
    def refuse_conflicts(cls, settings: Any) -> None:
        """Raises a `C2PromptError` if fields contradict each other. A sweep asks before its first run."""

    @classmethod
    def uses_unlabelled(cls, settings: Any) -> bool:
        """Whether clients without labels take part. A request reaches them only if its `who` names them."""
        return False

    @classmethod
    def can_change_backbone(cls, settings: Any) -> bool:
        """Whether a finished run can be continued on another backbone, through `on_new_backbone`."""
        return False

    @abstractmethod
    def init(self) -> Any:
        """The server's state before the first round."""

    def initial_client_memory(self) -> dict[str, PyTree]:
        """The entries that each client starts with, by name and without a client axis. The server never sees them."""
        return {}

    def start_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        """Runs before a phase's first round."""
        return state

    @abstractmethod
    def train(self, state: Any, now: Round, clients: Clients) -> tuple[Any, Uploads]:
        """Has the clients train. Gives the state, usually unchanged, and what the aggregation rule is to see."""

    @abstractmethod
    def commit(self, state: Any, now: Round, uploads: Uploads) -> Any:
        """Stores the active clients' aggregated prompts and heads, and makes any update of the server's own."""

    def before_testing(self, state: Any, now: Round, clients: Clients) -> Any:
        """Runs after a phase's last round has been committed, and before the phase is tested."""
        return state

    def end_phase(self, state: Any, now: Round, clients: Clients) -> Any:
        """Runs after a phase has been tested, if another follows, while its clients still have their images."""
        return state

    @abstractmethod
    def predictor(self, state: Any, now: Round) -> Predictor:
        """The model to test."""

    def personal_predictor(self, state: Any, now: Round) -> Predictor | None:
        """Each client's own model, if it has one: a predictor with `Memory` in the place of some of its arrays."""
        return None

    def client_predictor(self, state: Any, now: Round, client: int) -> Predictor:
        """Under `has_client_models`, one client's model, with `Memory` in the place of its arrays."""
        raise NotImplementedError(f"{type(self).__name__} has client models, so it must define client_predictor.")

    def on_new_backbone(self, old_state: Any, drift: Drift) -> Any:
        """The state to go on from, given that of a run on another backbone and how the frozen features have changed."""
        raise NotImplementedError

    def gathered_statistics(self, state: Any) -> GatheredStatistics | None:
        """Any statistics of frozen features that the server holds, for an audit to attack."""
        return None

    def matrices(self, state: Any) -> dict[str, Array]:
        """Any matrices that a report should draw, by name."""
        return {}

    def trained_parameters(self, params: PyTree) -> dict[str, int]:
        """How many `prompts`, `head` and `label_tokens` values one client trains, given its `params` in "training"."""
        prompts, head = prompts_and_head(params)
        if head is None and isinstance(prompts, dict) and prompts.keys() == {"weight", "bias"}:  # Only a linear head.
            prompts, head = None, prompts
        tokens = self.federation.task_classes.shape[1] * self.label_token_count * self.federation.width
        return {"prompts": count_values(prompts), "head": count_values(head), "label_tokens": tokens}
