"""What runs on a client: a batch of its images, and the loss that it minimises."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, cast

import jax

from c2prompt_jax.base.arrays import Array, PyTree, pytree, shares
from c2prompt_jax.base.errors import C2PromptError

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_ABSENT = cast(Array, None)  # In a batch that was made by hand.
_OF_THE_WHOLE_BATCH = ("class_mask", "classes", "key", "step")


class Batch(NamedTuple):
    """One client's images, as far as the frozen backbone takes them. What a function does not use is not computed."""

    pixels: Array  # [B, H, W, 3] in [0, 1]
    hidden: Array  # [B, S, D] the input of the method's first block
    query: Array  # [B, D] the feature without prompts
    labels: Array  # [B] rows of the task's head
    mask: Array  # [B] False for padding
    class_mask: Array  # [Y] the rows that are in use
    targets: Array | None = None  # What the objective's teacher said.
    classes: Array = _ABSENT  # [Y] the real class of each row
    labelled: Array = _ABSENT  # [B] False where the label is withheld, and is given as 0
    views: Array | None = None  # [B, V, H, W, 3] further crops and flips of each image, if they were asked for
    keys: Array = _ABSENT  # [B] a random key for each image at this step
    key: Array = _ABSENT  # A random key for this client and step.
    step: Array = _ABSENT  # Counted from 0 in each call of `minimise`.

    @property
    def membership(self) -> Array:
        """One-hot labels [B, Y], all zero for padding and for an image without a label."""
        counted = self.mask & self.labelled if self._fits(self.labelled) else self.mask
        return jax.nn.one_hot(self.labels, len(self.class_mask)) * counted[:, None]

    @property
    def real_labels(self) -> Array:
        """Each image's real class, [B]."""
        return self.classes[self.labels]

    def each(self, function: Callable[["Batch"], PyTree]) -> PyTree:
        """Calls `function` on every example as a batch of one, and stacks the results, [B, ...]."""
        return jax.vmap(lambda one: function(self._replace(**one)))(self._of_examples(lambda leaf: leaf[:, None]))

    def only(self, examples: Array) -> "Batch":
        """The batch of the examples at the given positions."""
        return self._replace(**self._of_examples(lambda leaf: leaf[examples]))

    def _of_examples(self, change: Callable[[Array], Array]) -> dict[str, Any]:
        by_example = {name: value for name, value in self._asdict().items() if name not in _OF_THE_WHOLE_BATCH}
        by_example |= {name: None for name in ("labelled", "views", "keys") if not self._fits(by_example[name])}
        return dict(jax.tree.map(change, by_example))

    def _fits(self, column: Array | None) -> bool:
        """A method may replace the fields that it knows by longer ones, and leave the others."""
        return column is not None and len(column) == len(self.mask)


class Objective(ABC):
    """One client's loss. A subclass is a `pytree` of what all clients share; `own` is what differs between them."""

    tallies_histograms: ClassVar[bool] = False  # If so, clients send the tally only when the rule reads histograms.

    @abstractmethod
    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        """Named losses [B], and a tally: any pytree, to be summed over all micro-batches."""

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

    def after_step(self, params: PyTree, own: PyTree) -> PyTree:
        """The parameters to go on with, from those that a step of the optimiser gave."""
        return params

    def summarise(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> PyTree:
        """Statistics of the trained model, to be summed over one more pass of the client's images."""
        raise C2PromptError(f"The clients are asked for a summary, but {type(self).__name__} defines no `summarise`.")


@pytree
class Wrapped(Objective):
    """Another objective, for a subclass to change in part. `own` is a pair: that objective's, and the subclass's."""

    inner: Objective

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[dict[str, Array], PyTree]:
        return self.inner.terms(backbone, params, own[0], batch)

    def weights(self, own: PyTree, labels: Array, mask: Array) -> dict[str, Array]:
        return self.inner.weights(own[0], labels, mask)

    def combine(self, own: PyTree, totals: dict[str, Array]) -> dict[str, Array] | None:
        return self.inner.combine(own[0], totals)

    def logits(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> Array:
        return self.inner.logits(backbone, params, own[0], batch)

    def teach(self, backbone: "Backbone", start: PyTree, own: PyTree, batch: Batch) -> Array | None:
        return self.inner.teach(backbone, start, own[0], batch)

    def after_step(self, params: PyTree, own: PyTree) -> PyTree:
        return self.inner.after_step(params, own[0])

    def summarise(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> PyTree:
        return self.inner.summarise(backbone, params, own[0], batch)


def mean_weights(mask: Array) -> Array:
    return shares(mask * 1.0)
