"""Exemplars: a few training images that a client keeps in its memory, to replay in later tasks."""

from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, pytree, take
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import Keep, Memory
from c2prompt_jax.methods.objective import Batch

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class Replayed(NamedTuple):
    """An exemplar for each image of a batch."""

    pixels: Array  # [B, H, W, 3] in [0, 1]
    query: Array  # [B, D]
    real_labels: Array  # [B]
    mask: Array  # [B] False for padding, and everywhere while the client has no exemplar


@pytree
class Exemplars:
    """An entry of a client's memory with room for M images. The filled places come first."""

    images: Array  # [M, H, W, 3] uint8
    query: Array  # [M, D]
    real_labels: Array  # [M]
    priorities: Array  # [M] random numbers, of which a class keeps its lowest; infinite for an empty place

    @staticmethod
    def empty(federation: Federation, size: int) -> "Exemplars":
        """For `initial_client_memory`."""
        side = federation.backbone.architecture.image_size
        return _empty(size, (side, side, 3), federation.width)

    def draw(self, batch: Batch) -> Replayed:
        """Draws one exemplar for each image of the batch, uniformly and with replacement."""
        filled = jnp.isfinite(self.priorities).sum()
        # Not the images' own keys, which the method may use for something else.
        places = jax.vmap(lambda key: jax.random.randint(jax.random.fold_in(key, 0xE8), (), 0, filled))(batch.keys)
        drawn = take(self, places)
        return Replayed(drawn.images / 255, drawn.query, drawn.real_labels, batch.mask & (filled > 0))


def keep_exemplars(clients: Clients, name: str, who: np.ndarray | None = None) -> None:
    """Has clients add random images of their current task to the `Exemplars` in the entry `name` of their memory.

    All classes that a client has met share the room evenly, so new classes displace images of old ones.
    """
    options = {"combine": _balanced, "arriving": True, "augment": False, "keep": Keep(name, _add)}
    clients.sum("exemplars", _candidates, Memory(name), who, **options)  # type: ignore[arg-type]


def _empty(size: int, image_shape: tuple[int, ...], width: int) -> Exemplars:
    images, labels = jnp.zeros((size, *image_shape), jnp.uint8), jnp.zeros(size, jnp.int32)
    return Exemplars(images, jnp.zeros((size, width)), labels, jnp.full(size, jnp.inf, jnp.float32))


def _candidates(backbone: "Backbone", kept: Exemplars, batch: Batch) -> Exemplars:
    priorities = jnp.where(batch.mask & batch.labelled, jax.vmap(jax.random.uniform)(batch.keys), jnp.inf)
    offered = Exemplars(jnp.round(255 * batch.pixels).astype(jnp.uint8), batch.query, batch.real_labels, priorities)
    return _balanced(_empty(len(kept.priorities), kept.images.shape[1:], batch.query.shape[1]), offered)


def _add(kept: Exemplars, offered: Exemplars) -> tuple[Exemplars, None]:
    return _balanced(kept, offered), None


def _balanced(first: Exemplars, second: Exemplars) -> Exemplars:
    """As many as `first` has room for: each class's lowest priority, then each class's second lowest, and so on."""
    both = jax.tree.map(lambda *parts: jnp.concatenate(parts), first, second)
    by_class = jnp.lexsort([both.priorities, both.real_labels])
    labels, priorities = both.real_labels[by_class], both.priorities[by_class]
    ranks = jnp.arange(len(priorities)) - jnp.searchsorted(labels, labels)
    chosen: Exemplars = take(
        both, by_class[jnp.lexsort([priorities, ranks, jnp.isinf(priorities)])[: len(first.priorities)]]
    )
    return chosen
