"""Requests under secure aggregation, where the server learns one sum over the sites and no site's own values.

Local training whose results a rule expects by client becomes their mean by images, and each site seems to have sent
that. A row of the head is averaged over the sites whose tasks have its class.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from c2prompt_jax.aggregation.interface import has_prompts_and_head
from c2prompt_jax.backends.sites.replies import pack, unpack
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.requests import Minimise, Pool, Request, Trained, is_averaged


class Weighting(NamedTuple):
    """How a method averages its heads."""

    by_class_images: bool  # Whether a row counts by the client's images of its class, or else by all its images.
    trains_only_a_head: bool


WEIGHTINGS = Weighting(False, False), Weighting(True, False), Weighting(True, True)


class Share(NamedTuple):
    """What one client's trained model counts for in the mean. It travels as JSON."""

    images: int
    classes: list[int]  # [Y]
    row_weights: list[int]  # [Y]
    class_count: int
    trains_only_a_head: bool

    @classmethod
    def of(cls, request: Request, federation: Federation, client: int, weighting: Weighting) -> "Share":
        task, images = request.now.task_ids[client], int(request.now.images[client])
        rows = request.now.class_counts[client] if weighting.by_class_images else images * federation.class_mask[task]
        classes = federation.task_classes[task].tolist()
        return cls(images, classes, rows.tolist(), federation.class_count, weighting.trains_only_a_head)

    def by_real_class(self, rows: np.ndarray) -> np.ndarray:
        """Weighted, from [Y, ...] to [C, ...]."""
        weighted = np.zeros((self.class_count, *rows.shape[1:]), np.float32)
        np.add.at(weighted, self.classes, (rows.T * np.array(self.row_weights, np.float32)).T)
        return weighted


def require_only_sums(request: Request, values: PyTree, is_private: bool) -> None:
    """`values` are one client's, as it would send them."""
    if isinstance(request, Minimise):
        if not (is_averaged(request) and request.weigh) and jax.tree.leaves(values.tally):
            raise _refusal(f"a tally of {request.purpose!r}")
        if is_private and not is_averaged(request):
            raise _refusal("an update to clip")
    elif not isinstance(request, Pool) and jax.tree.leaves(values):
        raise _refusal(repr(request.purpose))


def has_terms(request: Request, values: PyTree) -> bool:
    """Whether anything comes back but a loss, which is withheld."""
    return bool(jax.tree.leaves((values.params, values.tally) if isinstance(request, Minimise) else values))


def terms_of(request: Request, values: PyTree, share: Share) -> PyTree:
    """What one client adds to the sum."""
    if not isinstance(request, Minimise):
        return values
    if is_averaged(request):
        return values.params, values.tally

    def weighted(is_head: bool, leaf: np.ndarray) -> np.ndarray:
        return share.by_real_class(leaf) if is_head else share.images * leaf

    return jax.tree.map(weighted, head_leaves(values.params, share), values.params)


def as_vector(terms: PyTree) -> np.ndarray:
    return np.concatenate([np.zeros(0), *(array.ravel() for array in pack(terms, None))])


def from_vector(vector: np.ndarray, like: PyTree) -> PyTree:
    arrays = pack(like, None)
    pieces = np.split(vector, np.cumsum([array.size for array in arrays])[:-1])
    return unpack([piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)], like, None)


def reply_from(request: Request, blank: PyTree, total: PyTree, shares: dict[int, Share]) -> PyTree:
    """The reply's values, given the sum of the terms of the clients in `shares`."""
    if not isinstance(request, Minimise):
        return total
    if is_averaged(request):
        params, tally = jax.tree.map(_in_type_of, (blank.params, blank.tally), total)
        return Trained(params, tally, blank.losses)
    images = sum(share.images for share in shares.values())
    of_class = np.sum([share.by_real_class(np.ones(len(share.classes))) for share in shares.values()], 0)

    def spread(is_head: bool, start: np.ndarray, summed: np.ndarray) -> np.ndarray:
        by_client = np.array(start)
        for client, share in shares.items():
            if is_head:
                classes = np.array(share.classes)[counted := np.array(share.row_weights) > 0]
                by_client[client, counted] = (summed[classes].T / of_class[classes]).T
            else:
                by_client[client] = summed / images
        return by_client

    heads = head_leaves(take(blank.params, 0), next(iter(shares.values())))
    return blank._replace(params=jax.tree.map(spread, heads, blank.params, total))


def head_leaves(params: PyTree, share: Share) -> PyTree:
    """For each leaf of one client's params, whether it is a head's, with a row for each class of the task."""

    def is_head(path: tuple[Any, ...], leaf: np.ndarray) -> bool:
        under_head = has_prompts_and_head(params) and path[0].key == "head"
        return (under_head or share.trains_only_a_head) and np.shape(leaf)[:1] == (len(share.classes),)

    return jax.tree.map_with_path(is_head, params)


def _in_type_of(like: np.ndarray, values: np.ndarray) -> np.ndarray:
    return (values if like.dtype.kind == "f" else values.round()).astype(like.dtype)


def _refusal(what: str) -> C2PromptError:
    return C2PromptError(
        f"This run asks each site for {what}, and under secure aggregation the server sees only sums. "
        "Use ncm, ridge or a method that only averages, such as fed_lora, or turn secure-aggregation off."
    )
