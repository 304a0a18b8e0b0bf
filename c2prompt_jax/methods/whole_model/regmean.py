"""RegMean (Jin et al., ICLR 2023): each linear layer is merged by least squares on the clients' inputs to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import jax
import numpy as np

from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.schema import PartShare, Positive
from c2prompt_jax.methods import Batch, Clients, Round, Symmetric, pytree
from c2prompt_jax.methods.parts.regression_mean import block_grams, gram, over_gram, times_gram
from c2prompt_jax.methods.parts.tuning import Model, ModelLoss, State
from c2prompt_jax.methods.parts.whole_model import WholeModel, WholeModelSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_GRAM_OF = {"key": "query", "value": "query", **{name: name for name in ("query", "output", "expand", "contract")}}


@dataclass(frozen=True)
class Settings(WholeModelSettings):
    name: str = "regmean"
    encoder_learning_rate: Positive | None = 1e-5
    off_diagonal: PartShare = 0.5


@pytree
class LossWithGrams(ModelLoss):
    def summarise(self, backbone: "Backbone", params: Model, own: None, batch: Batch) -> PyTree:
        tuned = backbone.with_weights(params["encoder"])
        hidden = tuned.embed(batch.pixels) if self.encoder.reads_pixels else batch.hidden
        head = Symmetric(gram(self.features(backbone, params, batch), batch.mask))
        return block_grams(tuned, hidden, self.encoder.blocks, batch.mask) | {"head": head, "images": batch.mask.sum()}


def _by_layer(on_matrix: Callable[..., np.ndarray], factor: float, grams: PyTree, update: Model) -> Model:
    """Applies `on_matrix(gram, matrix [in, out])` to the linear layers, and multiplies all else by `factor`."""

    def change(path: PyTree, leaf: np.ndarray) -> np.ndarray:
        match [entry.key for entry in path]:
            case ["encoder", "blocks", layer, "kernel"]:
                return on_matrix(grams[_GRAM_OF[layer]], leaf)
            case ["head", "weight"]:
                return on_matrix(grams["head"], leaf.T).T
        return factor * leaf

    changed: Model = jax.tree.map_with_path(change, update)
    return changed


class RegMean(WholeModel):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 1e-5, "train.optimizer": "adamw", "train.weight_decay": 0.1}

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        """It merges the updates, which all start from one model, so that a weight with no input stays as it is."""
        model, off_diagonal = state["model"], self.settings.off_diagonal

        def weigh(grams: PyTree, update: Model) -> Model:
            return _by_layer(partial(times_gram, off_diagonal=off_diagonal), float(grams["images"]), grams, update)

        weighed, grams, _ = clients.merge("training", LossWithGrams(self.encoder), model, self.recipe, weigh)
        update = _by_layer(
            partial(over_gram, off_diagonal=off_diagonal), 1 / max(1, int(grams["images"])), grams, weighed
        )
        merged, images = jax.tree.map(np.add, model, update), now.class_counts.sum(1) * clients.answered
        return {
            "model": merged | {"head": self.undiluted(model["head"], merged["head"], images, self.task_classes(now))}
        }


build = RegMean
