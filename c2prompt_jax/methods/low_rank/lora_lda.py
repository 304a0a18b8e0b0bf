"""One shared LoRA, trained under a linear discriminant that the server solves from the clients' sums.

Clients never train the head, so their skewed labels cannot bias it. Training moves the features, so after each phase
the server measures that drift on the images at hand, and moves the statistics of earlier images along with it.
`docs/method.md` has the equations and credits the sources.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, in_float32, in_float64, take
from c2prompt_jax.base.schema import Count, Index, NonNegative, Positive
from c2prompt_jax.equations import discriminant, losses
from c2prompt_jax.equations.drift import PairedSums, fit_small_drift
from c2prompt_jax.methods import Batch, Clients, Federation, Method, Objective, Predictor, Round, Rows, pytree
from c2prompt_jax.methods.feature_statistics import class_sums, paired_sums
from c2prompt_jax.methods.markers import PerPhase
from c2prompt_jax.methods.parts.adapted_ridge import AdaptedFeatures, blank_ridge
from c2prompt_jax.methods.parts.encoders import Lora, Projections, blocks_from
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head
from c2prompt_jax.methods.parts.solved import Statistics
from c2prompt_jax.methods.parts.tuning import EncoderPredictor
from c2prompt_jax.methods.parts.uploads import for_each_client, store_shared, uploads_of
from c2prompt_jax.methods.recipe import Recipe

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone


@dataclass(frozen=True)
class Settings:
    name: str = "lora_lda"
    first_block: Index = 0
    rank: Count = 16
    projections: Projections = ("query", "value")
    head_scale: Positive = 20.0
    rate_exponent: NonNegative = 1.0
    correct_drift: bool = True


@pytree
class State:
    lora: PyTree
    measured_lora: PyTree  # The one whose features the statistics describe.
    measured_phase: Array  # The last phase after which they were brought up to date.
    held: Statistics  # Of the images that clients still have.
    past: Statistics  # Of those that are gone.
    head: Heads  # Over the real classes.


@pytree
class FixedHeadLoss(Objective):
    """Cross-entropy over a task's classes. The params are the LoRA, and `own` is the task's rows of the head."""

    encoder: Lora

    def logits(self, backbone: "Backbone", params: PyTree, own: Heads, batch: Batch) -> Array:
        return apply_head(own, self.encoder.of_batch(backbone, params, batch))

    def terms(self, backbone: "Backbone", params: PyTree, own: Heads, batch: Batch) -> tuple[dict[str, Array], None]:
        logits = self.logits(backbone, params, own, batch)
        return {"cross_entropy": losses.cross_entropy(logits, batch.labels, batch.class_mask)}, None


def _drift_sums(old: AdaptedFeatures, new: AdaptedFeatures, backbone: "Backbone", own: None, batch: Batch) -> PyTree:
    before, after = old(backbone, batch.hidden), new(backbone, batch.hidden)
    return {"paired": paired_sums(before, after, batch.mask), "by_class": class_sums(after, new.class_count, batch)}


def _total(*trees: PyTree) -> PyTree:
    return jax.tree.map(lambda *leaves: sum(leaves), *in_float64(trees))


class LoraLda(Method):
    Settings = Settings
    config_defaults: ClassVar = {"train.learning_rate": 1e-3}
    trains_heads = False

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.encoder = Lora(blocks_from(settings.first_block, federation), settings.projections, settings.rank)
        self.first_block = self.encoder.first_block

    def init(self) -> State:
        lora, blank = self.encoder.init(self.federation), self._blank()
        return State(lora, lora, jnp.int32(-1), blank["statistics"], blank["statistics"], blank["ridge"])

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        if not now.joining.any():
            return state
        statistics = Partial(AdaptedFeatures.statistics, self._features(state.lora))
        arrived = clients.pool("class statistics", statistics, augment=False)
        return self._solved(state, _total(state.held, arrived), state.past)

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        """The rate falls with the held images' share of all so far, as a new sample's weight does in a running mean."""
        held, past = (float(np.sum(each["images"])) for each in (state.held, state.past))
        recipe, share = Recipe.of(self.federation.train), held / (held + past) if past else 1.0
        recipe = recipe._replace(learning_rate=recipe.learning_rate * share**self.settings.rate_exponent)
        copies = for_each_client(self.federation, state.lora)
        heads = PerPhase(take(state.head, self.federation.task_classes[now.task_ids]))
        trained = clients.minimise("training", FixedHeadLoss(self.encoder), copies, recipe, heads)
        return state, uploads_of(trained, copies, self.federation, now)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        return replace(state, lora=store_shared(state.lora, uploads))

    def before_testing(self, state: State, now: Round, clients: Clients) -> State:
        """Measures the held images again, and moves the statistics of past ones as those have moved."""
        old, new = self._features(state.measured_lora), self._features(state.lora)
        blank: Statistics = self._blank()["statistics"]
        measured, pairs = {"leaving": blank, "staying": blank}, []
        for name, chosen in ("leaving", now.leaving), ("staying", ~now.leaving):
            who = chosen & now.active & ~now.unlabelled
            if not who.any():
                continue
            if self.settings.correct_drift:
                sums = clients.pool(f"drift, {name}", Partial(_drift_sums, old, new), who=who, augment=False)
                measured[name] = sums["by_class"] | {"gram": sums["paired"]["new_new"]}
                pairs.append(sums["paired"])
            else:
                statistics = Partial(AdaptedFeatures.statistics, new)
                measured[name] = clients.pool(f"class statistics, {name}", statistics, who=who, augment=False)
        past = in_float64(state.past)
        if sum(each["images"] for each in pairs) >= 2:
            distinct_share = self.federation.repeats.distinct_share_in(now.phase)
            past = fit_small_drift(PairedSums(**_total(*pairs)), distinct_share).sums(past)
        state = self._solved(state, measured["staying"], _total(past, measured["leaving"]))
        clients.send(Rows(state.head, self.federation.seen_classes(now)))
        return replace(state, measured_lora=state.lora, measured_phase=jnp.int32(now.phase))

    def end_phase(self, state: State, now: Round, clients: Clients) -> State:
        """`before_testing` has not run if nobody was sampled in the phase's last round."""
        return state if state.measured_phase == now.phase else self.before_testing(state, now, clients)

    def predictor(self, state: State, now: Round) -> Predictor:
        return EncoderPredictor(self.encoder, state.lora, Classifier.of_classes(state.head, self.federation))

    def _features(self, lora: PyTree) -> AdaptedFeatures:
        return AdaptedFeatures(self.encoder, lora, None, self.federation.class_count)

    def _blank(self) -> dict[str, PyTree]:
        return blank_ridge(self.federation.class_count, self.federation.width)

    def _solved(self, state: State, held: Statistics, past: Statistics) -> State:
        # Distances grow with the width, so the scale is that of their mean over it.
        scale = self.settings.head_scale / self.federation.width
        head = {name: scale * rows for name, rows in discriminant.of_sums(**_total(held, past)).items()}
        return replace(state, **in_float32({"held": held, "past": past, "head": head}))


build = LoraLda
