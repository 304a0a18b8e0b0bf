"""What a run would cost, from the engine's own programs, traced on shapes and never run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct as Shape

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import RehearsedClients
from c2prompt_jax.backends.vmap import steps
from c2prompt_jax.backends.vmap.mesh import over_clients
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.backends.vmap.steps import Client, Descent, Feed, Frozen, Segment
from c2prompt_jax.base.arrays import PyTree, size_in_bytes, take
from c2prompt_jax.federation.modes import respondents_of
from c2prompt_jax.inference import forward
from c2prompt_jax.methods.interface import LabelTokens, Objective, Recipe, Round, Trained
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Experiment


@dataclass
class Costs:
    journal: Journal = field(default_factory=Journal)
    flops: Counter[str] = field(default_factory=Counter)  # By purpose.
    steps: Counter[str] = field(default_factory=Counter)  # Of all clients together.
    programs: dict[str, Any] = field(default_factory=dict)  # Each purpose's traced step, to be lowered or compiled.
    state_bytes: int = 0


def estimate_costs(engine: Engine, execution: Execution | None = None) -> Costs:
    """Plays every round with clients that count instead of computing. Padding and reference runs are left out."""
    experiment, execution = engine.experiment, execution or engine.execution
    costs, timeline, tracer = Costs(), experiment.data.timeline, Tracer(experiment, execution)
    state = engine.init()
    first_phase = state.rounds_done // timeline.rounds_per_phase
    while state.rounds_done < timeline.rounds:
        state, _ = engine.arrangement.play(state, partial(_CountingClients, tracer, costs))
    costs.state_bytes = size_in_bytes((state.method, state.rule))

    trained = sum(
        len(holding.rows) for holding in experiment.trained_plan.holdings if holding.last_phase >= first_phase
    )
    costs.flops["kept views"] = trained * execution.views * tracer.view_flops()
    respondents = respondents_of(experiment.members, state.method, timeline.rounds - 1)
    encoding, prediction = tracer.test_flops(respondents[0].predictor)
    passes = (1 + experiment.settings.evaluation.task_free) if timeline.task_known else len(respondents)
    tests = experiment.settings.evaluation.test
    tested = [(tests * task.test_images + task.validation_images, task.first_phase) for task in timeline.tasks]
    for images, start in [*tested, (tests * len(experiment.data.plan.held_out), 0)]:
        costs.flops["testing"] += images * (
            encoding + (timeline.phases - max(start, first_phase)) * passes * prediction
        )
    return costs


class Tracer:
    """Shapes of what the engine's programs take, and the compiler's count of their operations."""

    def __init__(self, experiment: Experiment, execution: Execution) -> None:
        self.experiment, self.execution = experiment, execution
        backbone, block = experiment.weights.backbone, experiment.method.first_block
        self.federation = experiment.method.federation
        self.frozen, self._unrolled = (
            Frozen(jax.eval_shape(lambda net, how=how: net.prepared(*how), backbone), block)
            # The compiler counts a loop's body once, so operations are counted on unrolled blocks.
            for how in ((execution.precision, execution.unroll, execution.remat), ("float32", True, execution.remat))
        )
        self._counted: dict[Any, int] = {}

    def flops(self, key: Any, work: Callable[..., PyTree], *arguments: PyTree) -> int:
        """Of `work(frozen, *arguments)`."""
        if key not in self._counted:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                lowered = jax.jit(work).lower(self._unrolled, *shapes_of(arguments))
                self._counted[key] = round((lowered.cost_analysis() or {}).get("flops", 0))
        return self._counted[key]

    def tables(self, *leading: int, with_tokens: bool = False) -> steps.Tables:
        kept = {name: entry for name, entry in self.execution.kept.items() if with_tokens or "tokens" not in name}
        tables: Any = {
            name: Shape((*leading, *entry), np.uint8 if name == "images" else np.float32)
            for name, entry in kept.items()
        }
        return tables

    def feed(self, *leading: int) -> Any:
        augment, image = self.experiment.settings.train.augment, (*self.experiment.data.training_images.shape, 3)
        columns: Any = {
            "rows": Shape(leading, np.int32),
            "labels": Shape(leading, np.int32),
            "mask": Shape(leading, bool),
            "flips": None if augment == "none" else Shape(leading, bool),
            "boxes": Shape((*leading, 4), np.float32) if augment == "crop" else None,
            "images": None if "images" in self.execution.kept else Shape((*leading, *image), np.uint8),
        }
        return Feed(**columns)

    def view_flops(self) -> int:
        """Of filling the tables for one view of one image."""
        shape, kept = self.experiment.weights.backbone.architecture, self.execution.kept
        tokens: Any = Shape((1, self.experiment.method.label_token_count, shape.width), np.float32)
        images = {name: table for name, table in self.tables(1).items() if name == "images"}
        own = Client(self.federation.class_mask[0], label_tokens=tokens), self.feed(1)
        fills: dict[str, Any] = {
            "query": _query,
            "hidden": steps.plain_views,
            "hidden with tokens": steps.views_with_tokens,
        }
        return sum(self.flops(name, work, images, None, own) for name, work in fills.items() if name in kept)

    def test_flops(self, predictor: PyTree) -> tuple[int, int]:
        """Of one image's query, and of a prediction from that."""
        shape = self.experiment.weights.backbone.architecture
        image, hidden = (
            Shape((1, shape.image_size, shape.image_size, 3), np.uint8),
            Shape((1, shape.tokens, shape.width), np.float32),
        )
        encoding = self.flops("encode", forward.encode, image) + self.flops("query_of", forward.query_of, hidden)
        return encoding, self.flops(
            "predict", forward.predict, predictor, hidden, Shape((1, shape.width), np.float32), 0
        )

    def step_program(self, descent: Descent, client: Client, targets: steps.Tables) -> Any:
        """A segment of training, as `VmappedClients` calls it."""
        run, devices = self.execution, self.execution.devices
        chunk, by_row = (devices.rows, run.lanes), devices.chunk_sharding()
        carry = client.start, jax.eval_shape(descent.transformation.init, client.start)
        tables = self.tables(with_tokens=client.label_tokens is not None) | targets
        segment: Any = Shape((), np.int32), Shape((run.segment_steps,), np.int32), Shape((run.segment_steps,), bool)
        feed = self.feed(run.segment_steps, run.micro_batches, run.micro_batch)
        return over_clients.trace(
            steps.descend,
            devices,
            shapes_of(self.frozen, sharding=devices.sharding()),
            shapes_of(tables, devices.rows, run.capacity, sharding=by_row),
            shapes_of((descent, Segment(*segment)), sharding=devices.sharding()),
            (
                *shapes_of((client, carry), *chunk, sharding=by_row),
                shapes_of(feed, *chunk, sharding=devices.chunk_sharding(4)),
            ),
        )


def shapes_of(tree: PyTree, *leading: int, sharding: Any = None) -> PyTree:
    return jax.tree.map(
        lambda leaf: Shape((*leading, *leaf.shape), leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda same: same, tree),
    )


class _CountingClients(RehearsedClients):
    def __init__(self, tracer: Tracer, costs: Costs, now: Round) -> None:
        super().__init__(tracer.experiment.weights.backbone, tracer.federation, now, costs.journal)
        self._tracer, self._costs = tracer, costs

    def sum(
        self,
        purpose: str,
        function: Callable[..., PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
        arriving: bool = False,
    ) -> PyTree:
        self._count_pass(purpose, function, own, who)
        return super().sum(purpose, function, own, who, combine)

    def pool(
        self, purpose: str, function: Callable[..., PyTree], own: PyTree = None, who: np.ndarray | None = None
    ) -> PyTree:
        self._count_pass(purpose, function, own, self._now.joining if who is None else who)
        return super().pool(purpose, function, own, who)

    def _count_pass(self, purpose: str, function: Callable[..., PyTree], own: PyTree, who: np.ndarray | None) -> None:
        def work(frozen: Frozen, tables: steps.Tables, client: Client, feed: Feed) -> PyTree:
            return function(frozen.backbone, client.own, steps.observe(frozen, tables, client, feed))

        tracer, client = self._tracer, Client(self._federation.class_mask[0], take(own, 0))
        self._costs.flops[purpose] += int(self._images(who).sum()) * tracer.flops(
            purpose, work, tracer.tables(1), client, tracer.feed(1)
        )

    def minimise(
        self,
        purpose: str,
        objective: Objective,
        params: PyTree,
        recipe: Recipe,
        own: PyTree = None,
        who: np.ndarray | None = None,
        label_tokens: LabelTokens | None = None,
    ) -> Trained:
        tracer, run, images = self._tracer, self._tracer.execution, self._images(who)
        tokens, probability = label_tokens or (None, 0.0)
        client = Client(*take((self._federation.class_mask, own, params, tokens), 0))
        tables, targets = tracer.tables(1, with_tokens=tokens is not None), dict[str, Any]()
        if run.keeps_targets(recipe.epochs, with_tokens=tokens is not None):
            arguments = tables, objective, (client, tracer.feed(1))
            self._costs.flops[purpose] += (
                int(images.sum()) * run.views * tracer.flops((purpose, "teacher"), steps.targets, *arguments)
            )
            said = jax.eval_shape(steps.targets, tracer.frozen, *arguments)
            targets = {name: Shape((run.views, *leaf.shape[1:]), leaf.dtype) for name, leaf in said.items()}

        batches = -(-images // run.batch_size)
        step_counts = batches * recipe.epochs if recipe.steps is None else np.full_like(batches, recipe.steps)
        arguments = tables | shapes_of(targets, 1), objective, (client, tracer.feed(1))
        for with_tokens, share in (False, 1 - probability), (True, probability):
            if share:
                per_image = tracer.flops(
                    (purpose, with_tokens), partial(_gradient, with_tokens=with_tokens), *arguments
                )
                self._costs.flops[purpose] += round(share * per_image * (images * step_counts / batches).sum())
        self._costs.steps[purpose] += int(step_counts.sum())
        if purpose not in self._costs.programs:
            descent: Any = Descent(objective, recipe.learning_rate, recipe.optimizer)
            self._costs.programs[purpose] = tracer.step_program(descent, client, targets)
        return super().minimise(purpose, objective, params, recipe, own, who, label_tokens)

    def _images(self, who: np.ndarray | None) -> np.ndarray:
        return self._now.class_counts[self._taking_part(who)].sum(1)


def _query(frozen: Frozen, tables: steps.Tables, shared: None, own: tuple[Client, Feed]) -> PyTree:
    return steps.observe(frozen, tables, *own).query


def _gradient(
    frozen: Frozen, tables: steps.Tables, objective: Objective, own: tuple[Client, Feed], with_tokens: bool
) -> PyTree:
    client, feed = own
    return steps.gradient(frozen, tables, objective, client, client.start, feed, {"mean": feed.mask * 1.0}, with_tokens)
