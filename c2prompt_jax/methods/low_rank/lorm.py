"""LoRM (Salami et al., ICLR 2025): a fresh LoRA for each phase, merged over clients and phases in closed form.

Rounds train the factors "up" and "down" in turn. With one of them fixed, RegMean has a solution for the other.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, shares, take
from c2prompt_jax.base.schema import Count, Index, PartShare, Positive
from c2prompt_jax.methods import Batch, Clients, Predictor, Round, Symmetric, initial_class_head, pytree
from c2prompt_jax.methods.parts.encoders import QKV, Lora, blocks_from
from c2prompt_jax.methods.parts.heads import Heads
from c2prompt_jax.methods.parts.regression_mean import block_gram_diagonals, gram, over_gram, times_gram
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Tuning, TuningSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

_PROJECTIONS = (QKV, "output", "expand", "contract")


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "lorm"
    encoder_learning_rate: Positive | None = 5e-4
    first_block: Index = 0
    rank: Count = 16
    off_diagonal: PartShare = 0.5


@pytree
class AlternatingLoss(TaskLoss):
    encoder: Lora
    trains_up: bool

    def encoder_and_head(self, params: PyTree, batch: Batch) -> tuple[PyTree, Heads]:
        def gated(path: PyTree, factor: Array) -> Array:
            return jnp.where(self.trains_up == (path[-1].key == "up"), factor, jax.lax.stop_gradient(factor))

        return jax.tree.map_with_path(gated, params["prompts"]), params["head"]

    def summarise(self, backbone: "Backbone", params: PyTree, own: None, batch: Batch) -> PyTree:
        adapted = self.encoder.added_to(backbone, params["prompts"])
        diagonals = block_gram_diagonals(adapted, batch.hidden, self.encoder.blocks, batch.mask)
        diagonals[QKV] = diagonals.pop("query")
        return {
            "diagonals": diagonals,
            "head_gram": Symmetric(gram(self.features(backbone, params, batch), batch.mask)),
        }


def merge_up(down: np.ndarray, ups: np.ndarray, diagonals: np.ndarray) -> np.ndarray:
    """From the shared [E, in, r], and clients' [K, E, r, out] and Gram diagonals [K, E, in]: [E, r, out]."""
    grams = (down.mT * diagonals[..., None, :]) @ down
    return np.asarray(np.linalg.pinv(grams.sum(0), hermitian=True) @ (grams @ ups).sum(0))


def merge_down(down: np.ndarray, downs: np.ndarray, diagonals: np.ndarray) -> np.ndarray:
    """From clients' [K, E, in, r]. The row of an input that was always zero stays that of `down`."""
    weights = diagonals[..., None] / diagonals.sum(0)[..., None].clip(1e-30)
    return np.asarray(down + (weights * (downs - down)).sum(0))


def merge_phases(lora: PyTree, diagonals: PyTree) -> PyTree:
    """One LoRA from each phase's, [J, ...]. With diagonal Gram matrices, RegMean only scales each "down"'s rows."""
    weights = jax.tree.map(lambda of_phases: shares(of_phases.T).T[..., None], diagonals)
    return Lora.summed({name: pair | {"down": weights[name] * pair["down"]} for name, pair in lora.items()})


class Lorm(Tuning):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 5e-4}

    def build_encoder(self) -> Lora:
        return Lora(blocks_from(self.settings.first_block, self.federation), _PROJECTIONS, self.settings.rank)

    def init(self) -> State:
        lora = self.encoder.init_each_phase(self.federation)
        diagonals = {name: jnp.zeros(factors["down"].shape[:-1]) for name, factors in lora.items()}
        return {"lora": lora, "diagonals": diagonals, "head": initial_class_head(self.federation)}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        loss = AlternatingLoss(self.encoder, now.in_phase % 2 == 0)
        model = {"encoder": take(state["lora"], now.phase), "head": state["head"]}
        return state, self.train_model(loss, model, now, clients, summarise=True)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        active, lora = (
            np.asarray(uploads.active),
            jax.tree.map(np.array, {name: state[name] for name in ("lora", "diagonals")}),
        )
        trained, statistics = jax.tree.map(
            lambda leaf: np.asarray(leaf, float)[active], (uploads.prompts, uploads.statistics)
        )
        factor, merge = ("down", merge_down) if now.in_phase % 2 else ("up", merge_up)
        for name, diagonals in statistics["diagonals"].items():
            factors = take(lora["lora"][name], now.phase)
            factors[factor][:] = merge(factors["down"], trained[name][factor], diagonals)
            lora["diagonals"][name][now.phase] = diagonals.sum(0)
        heads = self._merged_heads(now.task_ids[active], statistics["head_gram"], uploads)
        return {**lora, "head": self.store_task_rows(state["head"], now, uploads._replace(heads=heads))}

    def predictor(self, state: State, now: Round) -> Predictor:
        return self.predictor_of({"encoder": merge_phases(state["lora"], state["diagonals"]), "head": state["head"]})

    def _merged_heads(self, tasks: np.ndarray, grams: np.ndarray, uploads: Uploads) -> Heads:
        """Gives each active client the RegMean of the heads of its task's clients."""
        weight, rows, off_diagonal = (
            np.array(uploads.heads["weight"]),
            np.flatnonzero(uploads.active),
            self.settings.off_diagonal,
        )
        for task in np.unique(tasks):
            own_rows, own_grams = rows[tasks == task], grams[tasks == task]
            products = times_gram(own_grams, weight[own_rows].mT, off_diagonal).sum(0)
            weight[own_rows] = over_gram(own_grams.sum(0), products, off_diagonal).T
        return {**uploads.heads, "weight": jnp.asarray(weight)}


build = Lorm
