"""Methods that train nothing: the server adds up statistics by real class, over all clients and tasks, and solves."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, einsum, take
from c2prompt_jax.methods.interface import Batch, Clients, Method, Predictor, Round, Trained, pytree
from c2prompt_jax.methods.parts.heads import Classifier, Heads
from c2prompt_jax.methods.parts.uploads import uploads_of

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

Statistics = dict[str, Array]  # `sums` [C, F] and `images` [C] by real class, and any others.


@pytree
class State:
    statistics: Statistics
    head: Heads  # Over the real classes.


@pytree
class SolvedPredictor(Predictor):
    features: Callable[[Array], Array]
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(self.features(query), task)


def class_sums(features: Array, classes: Array, batch: Batch) -> Statistics:
    """`classes` [Y, C] is the one-hot real class of each of the client's labels."""
    membership = einsum("by,yc->bc", batch.membership, classes)
    return {"sums": einsum("bc,bf->cf", membership, features), "images": membership.sum(0)}


def unchanged(query: Array) -> Array:
    return query


class Solved(Method):
    trains = False

    @property
    def features(self) -> Callable[[Array], Array]:
        """From queries [B, D] to what the head sees, as a pytree."""
        return Partial(unchanged)

    @abstractmethod
    def gather(self, classes: np.ndarray, now: Round, clients: Clients) -> Statistics:
        """The statistics of the images that arrive in this phase. `classes` [K, Y, C] is for `class_sums`."""

    @abstractmethod
    def solve(self, statistics: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The head, in float64."""

    def blank(self, width: int, **others: Array) -> State:
        rows, counts = jnp.zeros((self.federation.class_count, width)), jnp.zeros(self.federation.class_count)
        return State({"sums": rows, "images": counts, **others}, {"weight": rows, "bias": counts})

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if not now.joining.any():
            return state
        classes = self.federation.task_classes[now.task_ids, :, None] == np.arange(self.federation.class_count)
        arrived = self.gather(classes.astype(np.float32), now, clients)
        statistics = jax.tree.map(lambda old, new: np.asarray(old, float) + new, state.statistics, arrived)

        # A client sends a sum and a count for each of its classes, and gets the rows that it is tested on.
        row_bytes, head_size = 4 * (state.head["weight"].shape[1] + 1), self.federation.task_classes.shape[1]
        seen = self.federation.task_classes[self.federation.class_mask & now.started_tasks[:, None]]
        rows = head_size if self.federation.task_known else len(np.unique(seen))
        clients.count_traffic(up=head_size * row_bytes, who=now.joining)
        clients.count_traffic(down=rows * row_bytes)
        return State(*jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), (statistics, self.solve(statistics))))

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        nothing = Trained({"prompts": {}, "head": None}, None, jnp.zeros(self.federation.clients))
        return state, uploads_of(nothing, {}, self.federation, now)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return state

    def predictor(self, state: State, now: Round) -> SolvedPredictor:
        return SolvedPredictor(self.features, Classifier(take(state.head, self.federation.task_classes), state.head))
