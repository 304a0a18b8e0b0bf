"""Sums of features by class, and their Gram matrix: what a client computes, and what the server has gathered."""

from collections.abc import Callable
from dataclasses import field
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import STATIC, Array, PyTree, einsum, pytree, unit
from c2prompt_jax.methods.markers import ByClass, Symmetric
from c2prompt_jax.methods.objective import Batch

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class GatheredStatistics(NamedTuple):
    """Of all clients' training images so far."""

    features: Callable[[Array], Array]  # From queries [B, D] to the features [B, F] that were summed.
    sums: np.ndarray  # [C, F]
    images: np.ndarray  # [C]
    gram: np.ndarray | None = None  # [F, F]


def unchanged(query: Array) -> Array:
    return query


def class_sums(features: Array, class_count: int, batch: Batch) -> dict[str, ByClass]:
    membership = einsum("by,yc->bc", batch.membership, jax.nn.one_hot(batch.classes, class_count))
    return {"sums": ByClass(einsum("bc,bf->cf", membership, features)), "images": ByClass(membership.sum(0))}


def sums_and_gram(features: Array, class_count: int, batch: Batch) -> PyTree:
    features = features * batch.mask[:, None]
    return {**class_sums(features, class_count, batch), "gram": Symmetric(einsum("bf,bg->fg", features, features))}


def paired_sums(old: Array, new: Array, mask: Array) -> dict[str, Array | Symmetric]:
    """The fields of a `drift.PairedSums`, from two features of each image, [B, F] and [B, G]."""
    old, new = old * mask[:, None], new * mask[:, None]
    return {
        "images": mask.sum(),
        "old": old.sum(0),
        "new": new.sum(0),
        "old_old": Symmetric(einsum("bf,bg->fg", old, old)),
        "old_new": einsum("bf,bg->fg", old, new),
        "new_new": Symmetric(einsum("bf,bg->fg", new, new)),
    }


def unit_features(features_of: Callable[[Array], Array], query: Array) -> Array:
    """Each image's feature, computed from that image alone, at length 1. One that is not finite becomes zero."""
    features = unit(jax.vmap(lambda one: features_of(one[None])[0])(query))
    return jnp.where(jnp.isfinite(features).all(1, keepdims=True), features, 0)


@pytree
class UnitStatistics:
    """The only statistics that a private run releases. One image changes each of them by a length of at most 1."""

    features_of: Callable[[Array], Array]
    class_count: int = field(metadata=STATIC)
    names: tuple[str, ...] = field(metadata=STATIC)  # "images", "sums" and perhaps "gram"

    def of(self, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
        gather = sums_and_gram if "gram" in self.names else class_sums
        return gather(unit_features(self.features_of, batch.query), self.class_count, batch)
