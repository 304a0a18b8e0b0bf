"""PILoRA (Guo et al., ECCV 2024): a LoRA for each phase, orthogonal to the earlier ones, under learned prototypes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, einsum, length, take, where_rows
from c2prompt_jax.base.schema import Blocks, Count, NonNegative, Positive
from c2prompt_jax.equations import losses
from c2prompt_jax.methods import Batch, Clients, PerPhase, Predictor, Round, Rows, pytree, store_shared
from c2prompt_jax.methods.parts.encoders import Lora
from c2prompt_jax.methods.parts.gaussians import ClassSums, sums_by_class
from c2prompt_jax.methods.parts.heads import Heads
from c2prompt_jax.methods.parts.tuning import State, TaskLoss, Terms, Tuning, TuningSettings

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings(TuningSettings):
    name: str = "pilora"
    encoder_learning_rate: Positive | None = 1e-5
    blocks: Blocks = (0,)
    rank: Count = 4
    prototype_weight: NonNegative = 0.001
    orthogonality_weight: NonNegative = 0.5
    sparsity_weight: NonNegative = 0.01
    sharpness: NonNegative = 5.0


def distances(features: Array, prototypes: Array) -> Array:
    """‖f − p‖ / √D, [B, prototype]."""
    return length(jnp.square(features[:, None] - prototypes).mean(-1))


@pytree
class PrototypeLoss(TaskLoss):
    """The head is a dict of `prototypes` [Y, D]. `own` marks the real classes of other tasks, [C]."""

    by_phase: PyTree  # Every phase's LoRA, of which those after `phase` add nothing yet.
    phase: int
    prototypes: PyTree  # [C, D]
    term_weights: dict[str, float]

    def encoder_and_head(self, params: PyTree, batch: Batch) -> tuple[PyTree, Heads]:
        with_own = jax.tree.map(lambda table, own: table.at[self.phase].set(own), self.by_phase, params["prompts"])
        return Lora.summed(with_own), params["head"]

    def logits(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> Array:
        return -distances(self.features(backbone, params, batch), params["head"]["prototypes"])

    def terms(self, backbone: "Backbone", params: PyTree, own: Array, batch: Batch) -> tuple[Terms, ClassSums]:
        features = self.features(backbone, params, batch)
        to_all = distances(features, jnp.concatenate([params["head"]["prototypes"], self.prototypes]))
        downs = [(pair["down"], self.by_phase[name]["down"]) for name, pair in params["prompts"].items()]
        overlaps = sum(abs(einsum("eir,jeis->jers", new, old)).sum((1, 2, 3)) for new, old in downs)
        unweighted = {
            "prototype": jnp.take_along_axis(to_all, batch.labels[:, None], axis=1)[:, 0],
            "orthogonality": jnp.sum(overlaps, where=jnp.arange(len(downs[0][1])) < self.phase),
            "sparsity": sum(abs(new).sum() for new, _ in downs),
        }
        terms = {name: self.term_weights[name] * term * jnp.ones(len(features)) for name, term in unweighted.items()}
        cross_entropy = losses.cross_entropy(-to_all, batch.labels, jnp.concatenate([batch.class_mask, own]))
        return {"cross_entropy": cross_entropy, **terms}, sums_by_class(jax.lax.stop_gradient(features), batch)


def reweighted(prototypes: np.ndarray, means: np.ndarray, sharpness: float) -> np.ndarray:
    """One class's prototype [D], from the clients' [K, D]. Those nearest to the clients' class `means` weigh most."""
    nearness = 1 / (np.linalg.norm(prototypes[:, None] - means, axis=-1).sum(1) + 1e-10)
    weights = np.exp(sharpness * (nearness - nearness.max()) / (np.ptp(nearness) or 1))
    return np.asarray(weights @ prototypes / weights.sum())


class Pilora(Tuning):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 2e-3, "train.weight_decay": 1e-5}

    def build_encoder(self) -> Lora:
        self.federation.check_blocks("method.blocks", self.settings.blocks)
        return Lora(self.settings.blocks, ("query", "value"), self.settings.rank)

    def init(self) -> State:
        federation = self.federation
        prototypes = 0.1 * jax.random.normal(federation.key("prototypes"), (federation.class_count, federation.width))
        return {"lora": self.encoder.init_each_phase(federation), "prototypes": prototypes}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        weights = {
            name: getattr(self.settings, f"{name}_weight") for name in ("prototype", "orthogonality", "sparsity")
        }
        earlier = PerPhase(Rows(state["lora"], np.arange(self.federation.phases) < now.phase))
        others = self.federation.seen_classes(now) & ~self.task_classes(now)
        loss = PrototypeLoss(self.encoder, earlier, now.phase, Rows(state["prototypes"], others), weights)
        model = {"encoder": take(state["lora"], now.phase), "head": {"prototypes": state["prototypes"]}}
        return state, self.train_model(loss, model, now, clients, own=others)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        averaged = store_shared(take(state["lora"], now.phase), uploads)
        lora = where_rows(
            jnp.arange(self.federation.phases) == now.phase,
            jax.tree.map(lambda leaf: leaf[None], averaged),
            state["lora"],
        )
        classes, in_use = take((self.federation.task_classes, self.federation.class_mask), now.task_ids)
        trained, sums = jax.device_get((uploads.heads["prototypes"], uploads.statistics))
        prototypes, in_use = np.array(state["prototypes"]), in_use & np.asarray(uploads.active)[:, None]
        for label in np.unique(classes[in_use & (sums["images"] > 0)]):
            trains = in_use & (classes == label)
            holds = trains & (sums["images"] > 0)
            means = sums["sums"][holds] / sums["images"][holds][:, None]
            prototypes[label] = reweighted(trained[trains], means, self.settings.sharpness)
        return {"lora": lora, "prototypes": jnp.asarray(prototypes)}

    def predictor(self, state: State, now: Round) -> Predictor:
        """A logit is -½‖f − p‖², less the part that all classes share."""
        head = {"weight": state["prototypes"], "bias": -0.5 * jnp.square(state["prototypes"]).sum(1)}
        return self.predictor_of({"encoder": Lora.summed(state["lora"]), "head": head})


build = Pilora
