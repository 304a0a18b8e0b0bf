"""What one client's step is given, and the batch that a method sees of it."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from c2prompt_jax.backbone.architecture import Architecture
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.base.arrays import Array, PyTree
from c2prompt_jax.data.views import view
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.methods.objective import Batch
from c2prompt_jax.methods.requests import InputVariant

Tables = dict[str, Array]  # "images" [row, ...], and any kept result [row, view, ...]
VARIANT_HIDDEN = "hidden of the variant"


class Feed(NamedTuple):
    """Examples. A scanned function gets them as [step, micro-batch, B], and any other as [B]."""

    rows: Array  # In the tables.
    positions: Array  # Among the client's images.
    labels: Array  # -1 where the label is withheld.
    mask: Array
    flips: Array | None
    boxes: Array | None
    images: Array | None  # Only if they are needed, and not in the tables.
    views: tuple[tuple[Array | None, Array | None], ...] = ()  # The boxes and flips of each further view.
    view_ids: Array | None = None  # Which of its image's kept views each example is, if there are several.


class Client(NamedTuple):
    """One client's values for one request."""

    class_mask: Array
    classes: Array
    key_data: Array
    step_count: Array
    own: PyTree = None
    start: PyTree = None  # The parameters that training started with.
    variant_values: PyTree = None

    def without_request(self) -> "Client":
        return self._replace(own=None, start=None, variant_values=None)


class Segment(NamedTuple):
    """The steps of one call. They are the same for all clients, so that loops and branches stay so under vmap."""

    first_step: Array
    steps: Array
    micro_batches: Array  # [step]
    on_variant: Array  # [step]


def stored_image_shape(shape: tuple[int, int]) -> tuple[int, int]:
    """On the devices an image is [H, W * 3], since a TPU would pad a last axis of 3 to 128."""
    return shape[0], shape[1] * 3


def table_name(name: str, variant: InputVariant | None) -> str:
    return name if variant is None else f"{name} of the variant"


def observe(
    frozen: Frozen,
    tables: Tables,
    client: Client,
    feed: Feed,
    variant: InputVariant | None = None,
    step: Array | int = 0,
) -> Batch:
    """The batch as a method sees it. What the tables do not keep is computed."""
    backbone, block, size = frozen.backbone, frozen.first_block, frozen.backbone.architecture.image_size
    images, labels = _images(tables, feed, size), feed.labels.clip(0)
    pixels = view(images, feed.boxes, feed.flips, size)
    hidden = kept(tables, "hidden", feed, lambda: backbone.encode(pixels, block)).astype(jnp.float32)
    query = kept(tables, "query", feed, lambda: backbone.finish(hidden, block))
    if variant is not None:
        arguments = backbone, pixels, labels, client.variant_values, block
        hidden = kept(tables, VARIANT_HIDDEN, feed, lambda: variant.encode(*arguments)).astype(jnp.float32)
    key, for_images = jax.random.split(
        jax.random.fold_in(jax.random.wrap_key_data(client.key_data, impl="threefry2x32"), step)
    )
    return Batch(
        pixels,
        hidden,
        query,
        labels,
        feed.mask,
        client.class_mask,
        classes=client.classes,
        labelled=feed.labels >= 0,
        views=jnp.stack([view(images, *drawn, size) for drawn in feed.views], 1) if feed.views else None,
        keys=jax.vmap(jax.random.fold_in, (None, 0))(for_images, feed.positions),
        key=key,
        step=jnp.asarray(step, jnp.int32),
    )


def observe_either(
    frozen: Frozen,
    tables: Tables,
    client: Client,
    feed: Feed,
    variant: InputVariant,
    on_variant: Array,
    step: Array | int,
) -> tuple[Batch, Array]:
    """The batch in the variant or plain, in one shape, and how many tokens at the end of its `hidden` are padding."""
    seen = partial(observe, frozen, tables, client, feed, step=step)
    plain = seen()
    added = jax.eval_shape(lambda: seen(variant).hidden).shape[1] - plain.hidden.shape[1]

    def padded() -> Array:
        # Unless the query needs it anyway, the plain input is computed only in the steps that use it.
        return jnp.pad((seen() if "query" in tables else plain).hidden, ((0, 0), (0, added), (0, 0)))

    hidden = jax.lax.cond(on_variant, lambda: seen(variant).hidden, padded)
    return plain._replace(hidden=hidden), jnp.where(on_variant, 0, added)


def ignoring_padding(backbone: Backbone, batch: Batch, padding: Array | None) -> Backbone:
    """The backbone that attends to none of the last `padding` tokens of `batch.hidden`."""
    count = batch.hidden.shape[1]
    return backbone if padding is None else replace(backbone, visible=jnp.arange(count) < count - padding)


def kept(tables: Tables, name: str, feed: Feed, compute: Callable[[], PyTree]) -> PyTree:
    return look_up(tables[name], feed) if name in tables else compute()


def look_up(table: Array, feed: Feed) -> Array:
    return table[feed.rows, feed.view_ids if table.shape[1] > 1 else 0]


def kept_patches(shape: Architecture, dropped_share: float) -> int:
    return max(1, round((1 - dropped_share) * (shape.tokens - shape.leading_tokens)))


def drop_patches(batch: Batch, shape: Architecture, share: float) -> Batch:
    """Takes a random share of each image's patches out of `batch.hidden`. Its other tokens stay."""
    patches, remaining = shape.tokens - shape.leading_tokens, kept_patches(shape, share)

    def of_image(key: Array, tokens: Array) -> Array:
        # Not the image's own key, which the method may use for something else.
        chosen = jax.random.permutation(jax.random.fold_in(key, 0xD0), patches)[:remaining]
        leading, own, added = jnp.split(tokens, [shape.leading_tokens, shape.tokens])
        return jnp.concatenate([leading, own[chosen], added])

    return batch._replace(hidden=jax.vmap(of_image)(batch.keys, batch.hidden))


def _images(tables: Tables, feed: Feed, size: int) -> Array:
    images = tables["images"][feed.rows] if "images" in tables else feed.images
    if images is None:  # Work that `tracing` has found to read only queries. The compiler drops this stand-in.
        return jnp.zeros((len(feed.rows), size, size, 3), jnp.uint8)
    return images.reshape(*images.shape[:2], -1, 3)
