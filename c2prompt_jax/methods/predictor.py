"""The model that a method gives to be tested."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from c2prompt_jax.base.arrays import Array

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


class Predictor(ABC):
    """A model that starts from the frozen backbone's results. A subclass is a `pytree`."""

    @abstractmethod
    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        """Logits [B, Y] of a task's classes or, without a task, [B, C] of the real classes."""

    def unknown_score(self, backbone: "Backbone", hidden: Array, query: Array) -> Array | None:
        """[B], higher for an image that is less like any known class. With None, it is the energy of the logits."""
        return None


class PixelPredictor(Predictor):
    """A model that changes the embedding too. Its functions get pixels [B, H, W, 3] in the place of `hidden`."""
