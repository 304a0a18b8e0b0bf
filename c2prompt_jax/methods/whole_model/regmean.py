"""RegMean (Jin et al., ICLR 2023): each linear layer is merged by least squares on the clients' inputs to it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import PyTree
from c2prompt_jax.base.schema import PartShare, Positive
from c2prompt_jax.methods import Batch, Clients, Round, Symmetric, pytree
from c2prompt_jax.methods.parts.heads import Heads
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
        images = batch.mask.sum()
        rows = jnp.zeros(len(params["head"]["bias"]), int).at[batch.classes].add(images * batch.class_mask)
        grams = block_grams(tuned, hidden, self.encoder.blocks, batch.mask)
        return grams | {"head": head, "images": images, "rows": rows}


class _HeadUpdate(NamedTuple):
    gram: np.ndarray
    images: np.ndarray
    trains_row: np.ndarray  # [C]
    update: Heads


def _by_layer(on_matrix: Callable[..., np.ndarray], factor: float, grams: PyTree, update: Model) -> Model:
    """Applies `on_matrix(gram, matrix [in, out])` to the blocks' linear layers, and multiplies all else by `factor`."""

    def change(path: PyTree, leaf: np.ndarray) -> np.ndarray:
        match [entry.key for entry in path]:
            case ["encoder", "blocks", layer, "kernel"]:
                return on_matrix(grams[_GRAM_OF[layer]], leaf)
        return factor * leaf

    changed: Model = jax.tree.map_with_path(change, update)
    return changed


def _merged_head(arrived: list[_HeadUpdate], off_diagonal: float) -> Heads:
    """Each row's update is merged over the clients that train it."""
    grams, images, trains_row, updates = jax.tree.map(lambda *leaves: np.stack(leaves), *arrived)
    merged = {name: np.zeros_like(leaf[0]) for name, leaf in updates.items()}
    for owners in np.unique(trains_row[:, trains_row.any(0)], axis=1).T:
        rows = (owners == trains_row.T).all(1)
        products = times_gram(grams[owners], updates["weight"][owners][:, rows].mT, off_diagonal).sum(0)
        merged["weight"][rows] = over_gram(grams[owners].sum(0), products, off_diagonal).T
        merged["bias"][rows] = np.average(updates["bias"][owners][:, rows], 0, images[owners])
    return merged


class RegMean(WholeModel):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 1e-5, "train.optimizer": "adamw", "train.weight_decay": 0.1}

    def play_round(self, state: State, now: Round, clients: Clients) -> State:
        """It merges the updates, which all start from one model, so that a weight with no input stays as it is."""
        model, off_diagonal, heads = state["model"], self.settings.off_diagonal, list[_HeadUpdate]()

        def weigh(grams: PyTree, update: Model) -> Model:
            heads.append(_HeadUpdate(grams["head"], grams["images"], grams["rows"] > 0, update["head"]))
            return _by_layer(partial(times_gram, off_diagonal=off_diagonal), float(grams["images"]), grams, update)

        weighed, grams, _ = clients.merge("training", LossWithGrams(self.encoder), model, self.recipe, weigh)
        update = _by_layer(
            partial(over_gram, off_diagonal=off_diagonal), 1 / max(1, int(grams["images"])), grams, weighed
        )
        if heads:
            update["head"] = _merged_head(heads, off_diagonal)
        return {"model": jax.tree.map(np.add, model, update)}


build = RegMean
