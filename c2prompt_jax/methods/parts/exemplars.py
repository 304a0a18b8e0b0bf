"""Exemplars: a few training images that a client keeps in its memory, to replay in later tasks."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import Array, pytree, take, unit
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.markers import Keep, Memory
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.requests import Mapped

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class Replayed(NamedTuple):
    """An exemplar for each image of a batch."""

    pixels: Array  # [B, H, W, 3] in [0, 1], or None if only queries are kept
    query: Array  # [B, D]
    real_labels: Array  # [B]
    mask: Array  # [B] False for padding, and everywhere while the client has no exemplar


@pytree
class Exemplars:
    """An entry of a client's memory with room for M images. The filled places come first."""

    images: Array  # [M, H, W, 3] uint8, or None
    query: Array  # [M, D]
    real_labels: Array  # [M]
    priorities: Array  # [M] of which a class keeps its lowest; infinite for an empty place

    @staticmethod
    def empty(federation: Federation, size: int, pixels: bool = True) -> "Exemplars":
        """For `initial_client_memory`. Without `pixels`, an exemplar is only its query."""
        side = federation.backbone.architecture.image_size
        images: Any = jnp.zeros((size, side, side, 3), jnp.uint8) if pixels else None
        labels, priorities = jnp.zeros(size, jnp.int32), jnp.full(size, jnp.inf, jnp.float32)
        return Exemplars(images, jnp.zeros((size, federation.width)), labels, priorities)

    def draw(self, batch: Batch) -> Replayed:
        """Draws one exemplar for each image of the batch, uniformly and with replacement."""
        filled = jnp.isfinite(self.priorities).sum()
        # Not the images' own keys, which the method may use for something else.
        places = jax.vmap(lambda key: jax.random.randint(jax.random.fold_in(key, 0xE8), (), 0, filled))(batch.keys)
        drawn = take(self, places)
        pixels = jax.tree.map(lambda images: images / 255, drawn.images)
        return Replayed(pixels, drawn.query, drawn.real_labels, batch.mask & (filled > 0))


def keep_exemplars(clients: Clients, name: str, who: np.ndarray | None = None) -> None:
    """Has clients add random images of their current task to the `Exemplars` in the entry `name` of their memory.

    All classes that a client has met share the room evenly, so new classes displace images of old ones.
    """
    options = {"combine": _balanced, "arriving": True, "augment": False, "keep": Keep(name, _add)}
    clients.sum("exemplars", _candidates, Memory(name), who, **options)  # type: ignore[arg-type]


def herd_exemplars(clients: Clients, name: str, who: np.ndarray | None = None) -> None:
    """Like `keep_exemplars`, but each class keeps the images that `herding_ranks` puts first by their queries."""
    clients.map("exemplars", _offered, Memory(name), who, augment=False, keep=Keep(name, _add_herded), arriving=True)


@partial(jax.jit, static_argnums=3)
def herding_ranks(features: Array, labels: Array, mask: Array, most: int) -> Array:
    """Each image's place in its class's order, [N], or infinity for the masked and for those after the first `most`.

    The next in iCaRL's order is the image that takes the mean of the chosen unit features nearest to that of all.
    """
    count, features = len(labels), unit(features) * mask[:, None]
    groups, positions = jnp.unique(labels, size=count, return_inverse=True)[1], jnp.arange(count)

    def over_class(reduce: Callable[..., Array], values: Array) -> Array:
        return reduce(values, groups, count)[groups]

    total = partial(over_class, jax.ops.segment_sum)
    means = total(features) / jnp.maximum(total(mask * 1.0), 1)[:, None]

    def choose(rank: Array, ranks: Array) -> Array:
        chosen = total(features * jnp.isfinite(ranks)[:, None])
        free = mask & jnp.isinf(ranks)
        distances = jnp.where(free, jnp.square(means - (chosen + features) / (rank + 1)).sum(1), jnp.inf)
        # Two images are equally far from their mean, and rounding must not be what decides.
        nearest = free & (distances <= (1 + 1e-3) * over_class(jax.ops.segment_min, distances))
        return jnp.where(
            positions == over_class(jax.ops.segment_min, jnp.where(nearest, positions, count)), rank, ranks
        )

    rounds = jnp.minimum(most, total(mask * 1).max())
    return jnp.asarray(jax.lax.fori_loop(0, rounds, choose, jnp.full(count, jnp.inf, jnp.float32)))


def _offered(backbone: "Backbone", kept: Exemplars, batch: Batch) -> Exemplars:
    images = jax.tree.map(lambda _: jnp.round(255 * batch.pixels).astype(jnp.uint8), kept.images)
    priorities = jnp.where(batch.mask & batch.labelled, jax.vmap(jax.random.uniform)(batch.keys), jnp.inf)
    return Exemplars(images, batch.query, batch.real_labels, priorities)


def _candidates(backbone: "Backbone", kept: Exemplars, batch: Batch) -> Exemplars:
    empty = replace(jax.tree.map(jnp.zeros_like, kept), priorities=jnp.full_like(kept.priorities, jnp.inf))
    return _balanced(empty, _offered(backbone, kept, batch))


@jax.jit
def _add_herded(kept: Exemplars, offered: Mapped) -> tuple[Exemplars, None]:
    images, usable = offered.values, offered.mask & jnp.isfinite(offered.values.priorities)
    ranks = herding_ranks(images.query, images.real_labels, usable, len(kept.priorities))
    return _add(kept, replace(images, priorities=ranks))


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
