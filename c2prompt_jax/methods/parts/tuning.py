"""An encoder under one linear head over the real classes, which most baselines train.

A row of that head is averaged, by their images, over the clients that train it. Where all have the same task, that
is FedAvg. Where a class belongs to one client's task, its row is that client's.
"""

from abc import abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from c2prompt_jax.aggregation import Uploads
from c2prompt_jax.base.arrays import Array, PyTree, average_rows, count_values, pytree, take
from c2prompt_jax.base.schema import Positive
from c2prompt_jax.equations import losses
from c2prompt_jax.methods.clients import Clients
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.interface import Method
from c2prompt_jax.methods.objective import Batch, Objective
from c2prompt_jax.methods.parts.encoders import Encoder
from c2prompt_jax.methods.parts.heads import Classifier, Heads, apply_head, initial_class_head
from c2prompt_jax.methods.parts.uploads import for_each_client, store_shared, uploads_of
from c2prompt_jax.methods.predictor import PixelPredictor, Predictor
from c2prompt_jax.methods.recipe import Recipe
from c2prompt_jax.scenarios.rounds import Round

if TYPE_CHECKING:
    from c2prompt_jax.backbone.vit import Backbone

Model = dict[str, PyTree]  # The parameters of the "encoder", and the "head" [C, ...].
State = dict[str, PyTree]  # The "model", and whatever else a method keeps.
Terms = dict[str, Array]


@dataclass(frozen=True)
class TuningSettings:
    name: str = ""
    encoder_learning_rate: Positive | None = None


@pytree
class ModelLoss(Objective):
    """Cross-entropy over the task's classes, plus a subclass's `further_terms`. The params are a `Model`."""

    encoder: Encoder

    def encoder_and_head(self, params: PyTree, batch: Batch) -> tuple[PyTree, Heads]:
        """The head is the task's, [Y, ...]."""
        return params["encoder"], take(params["head"], batch.classes)

    def features(self, backbone: "Backbone", params: PyTree, batch: Batch) -> Array:
        return self.encoder.of_batch(backbone, self.encoder_and_head(params, batch)[0], batch)

    def logits(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> Array:
        return apply_head(self.encoder_and_head(params, batch)[1], self.features(backbone, params, batch))

    def terms(self, backbone: "Backbone", params: PyTree, own: PyTree, batch: Batch) -> tuple[Terms, PyTree]:
        encoder, head = self.encoder_and_head(params, batch)
        features = self.encoder.in_training(backbone, encoder, batch)
        cross_entropy = losses.cross_entropy(apply_head(head, features), batch.labels, batch.class_mask)
        return {"cross_entropy": cross_entropy, **self.further_terms(backbone, params, features, batch)}, None

    def further_terms(self, backbone: "Backbone", params: PyTree, features: Array, batch: Batch) -> Terms:
        return {}


@pytree
class TaskLoss(ModelLoss):
    """For a client that is sent only its task's rows of the head. The encoder's parameters are the "prompts"."""

    def encoder_and_head(self, params: PyTree, batch: Batch) -> tuple[PyTree, Heads]:
        return params["prompts"], params["head"]


@pytree
class EncoderPredictor(Predictor):
    encoder: Encoder
    params: PyTree
    classifier: Classifier

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        return self.classifier(self.encoder.features(backbone, self.params, hidden, query), task)


@pytree
class EncoderPixelPredictor(EncoderPredictor, PixelPredictor):
    pass


@pytree
class ModelPredictor(Predictor):
    """For a `Model` that is one entry of a client's memory."""

    encoder: Encoder
    model: Model
    task_classes: np.ndarray

    def predict(self, backbone: "Backbone", hidden: Array, query: Array, task: Array | None) -> Array:
        head = self.model["head"] if task is None else take(self.model["head"], self.task_classes[task])
        return apply_head(head, self.encoder.features(backbone, self.model["encoder"], hidden, query))


@pytree
class ModelPixelPredictor(ModelPredictor, PixelPredictor):
    pass


class Tuning(Method):
    """As it stands, clients train one shared encoder and their tasks' rows, and the server averages them."""

    def __init__(self, settings: Any, federation: Federation) -> None:
        super().__init__(settings, federation)
        self.encoder = self.build_encoder()
        self.first_block = self.encoder.first_block
        self.recipe = Recipe.of(federation.train, settings.encoder_learning_rate)

    @abstractmethod
    def build_encoder(self) -> Any:
        """An `Encoder`, from the settings."""

    def init(self) -> State:
        return {"model": {"encoder": self.encoder.init(self.federation), "head": initial_class_head(self.federation)}}

    def train(self, state: State, now: Round, clients: Clients) -> tuple[State, Uploads]:
        return state, self.train_model(TaskLoss(self.encoder), state["model"], now, clients)

    def commit(self, state: State, now: Round, uploads: Uploads) -> State:
        model = state["model"]
        head = self.store_task_rows(model["head"], now, uploads)
        return state | {"model": {"encoder": store_shared(model["encoder"], uploads), "head": head}}

    def predictor(self, state: State, now: Round) -> Predictor:
        return self.predictor_of(state["model"])

    def trained_parameters(self, params: PyTree) -> dict[str, int]:
        head = count_values(params.get("head"))
        return {"prompts": count_values(params) - head, "head": head, "label_tokens": 0}

    def predictor_of(self, model: Model) -> Predictor:
        kind = EncoderPixelPredictor if self.encoder.reads_pixels else EncoderPredictor
        return kind(self.encoder, model["encoder"], Classifier.of_classes(model["head"], self.federation))

    def train_model(self, objective: TaskLoss, model: Model, now: Round, clients: Clients, **options: Any) -> Uploads:
        """Every client trains a copy of the encoder. `options` go to `clients.minimise`."""
        copies = for_each_client(self.federation, model["encoder"])
        return self.train_encoders(objective, copies, model["head"], now, clients, **options)

    def train_encoders(
        self, objective: TaskLoss, encoders: PyTree, head: Heads, now: Round, clients: Clients, **options: Any
    ) -> Uploads:
        """Each client trains its own of `encoders` [K, ...]. Any tally becomes the uploads' statistics."""
        params = {"prompts": encoders, "head": take(head, self.federation.task_classes[now.task_ids])}
        trained = clients.minimise("training", objective, params, self.recipe, **options)
        return uploads_of(trained, encoders, self.federation, now)._replace(statistics=trained.tally)

    def store_task_rows(self, head: Heads, now: Round, uploads: Uploads) -> Heads:
        classes, in_use = take((self.federation.task_classes, self.federation.class_mask), now.task_ids)
        rows = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:]), uploads.heads)
        stored: Heads = average_rows(head, classes.ravel(), rows, (uploads.images[:, None] * in_use).ravel())
        return stored

    def task_classes(self, now: Round) -> np.ndarray:
        """The real classes of each active client's task, boolean [K, C]."""
        return self.classes_by_task()[now.task_ids] & now.active[:, None]

    def earlier_classes(self, now: Round) -> np.ndarray:
        """The real classes of the tasks that started before this phase, boolean [C]."""
        return np.asarray(self.classes_by_task()[now.started_tasks & (self.federation.task_phases < now.phase)].any(0))

    def classes_by_task(self) -> np.ndarray:
        """Boolean [T, C]."""
        federation = self.federation
        chosen = np.zeros((len(federation.task_classes), federation.class_count), bool)
        chosen[np.nonzero(federation.class_mask)[0], federation.task_classes[federation.class_mask]] = True
        return chosen


class WithTeacher(Tuning):
    """Its state also has the "teacher": the model as the phase started."""

    def init(self) -> State:
        state = super().init()
        return state | {"teacher": state["model"]}

    def start_phase(self, state: State, now: Round, clients: Clients) -> State:
        return state | {"teacher": state["model"]}


def finished(now: Round) -> np.ndarray:
    """The holdings that were over before this phase, boolean [H]. For `now.by_task`, they are tasks."""
    return now.started & ~np.isin(np.arange(len(now.started)), now.holding_ids)
