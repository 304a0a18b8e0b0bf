"""What a run would cost, from the engine's own programs, traced on shapes and never run."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import ShapeDtypeStruct as Shape

from c2prompt_jax.backbone.attention import PLAIN
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import ShapesBackend, one_client
from c2prompt_jax.backends.vmap import steps
from c2prompt_jax.backends.vmap.inputs import VARIANT_HIDDEN, Client, Feed, Segment, Tables, observe, stored_image_shape
from c2prompt_jax.backends.vmap.mesh import over_clients
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.backends.vmap.steps import Descent, Fold
from c2prompt_jax.base.arrays import PyTree, size_in_bytes
from c2prompt_jax.inference import forward
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.methods.requests import Minimise, OverImages, Reply, Request
from c2prompt_jax.methods.server_work import skipping_server_work
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.scenarios.plan import Plan, join


@dataclass
class Costs:
    journal: Journal = field(default_factory=Journal)
    flops: Counter[str] = field(default_factory=Counter)  # By purpose.
    steps: Counter[str] = field(default_factory=Counter)  # Of all clients together.
    programs: dict[str, Any] = field(default_factory=dict)  # Each purpose's last traced step, to be compiled.
    state_bytes: int = 0
    export_bytes: int = 0


def estimate_costs(engine: Engine, execution: Execution | None = None) -> Costs:
    """Plays every round with clients that count instead of computing. Padding and reference runs are left out."""
    experiment, execution = engine.experiment, execution or engine.execution
    costs, timeline, tracer = Costs(), experiment.data.timeline, Tracer(experiment, execution)
    state, backend = engine.init(), _CountingBackend(tracer, costs)
    first_phase = state.rounds_done // timeline.rounds_per_phase
    with skipping_server_work():
        while state.rounds_done < timeline.rounds:
            state, _ = engine.mode.play(engine.servers, state, engine.guarded(backend), costs.journal)
    costs.state_bytes = size_in_bytes((state.method, state.rule, state.clients))
    costs.export_bytes = size_in_bytes(engine.mode.arrays_to_predict(state))

    trained = sum(
        len(holding.rows) for holding in experiment.trained_plan.holdings if holding.last_phase >= first_phase
    )
    costs.flops["kept views"] = trained * (tracer.view_flops() + backend.variant_view_flops)
    models = engine.mode.models(state)
    encoding, prediction = tracer.test_flops(models[0].predictor)
    passes = (1 + experiment.settings.evaluation.task_free) if timeline.task_known else len(models)
    tests = experiment.settings.evaluation.test
    tested = [(tests * task.test_images + task.validation_images, task.first_phase) for task in timeline.tasks]
    for images, start in [*tested, (tests * len(experiment.data.plan.held_out), 0)]:
        costs.flops["testing"] += images * (
            encoding + (timeline.phases - max(start, first_phase)) * passes * prediction
        )
    if timeline.task_known and experiment.settings.evaluation.task_free and len(models) == 1:
        repeats = sum(_repeats(experiment.data.plan, phase, tests) for phase in range(first_phase, timeline.phases))
        costs.flops["testing"] -= repeats * prediction
    return costs


def _repeats(plan: Plan, phase: int, tests: bool) -> int:
    """How often a scored image comes again in another task, where it need not be classified without the task."""
    started = [task for task in plan.tasks if task.first_phase <= phase]
    rows = join([task.validation for task in started] + [task.test for task in started if tests])
    return len(rows) - len(np.unique(rows))


class Tracer:
    """Shapes of what the engine's programs take, and the compiler's count of their operations."""

    def __init__(self, experiment: Experiment, execution: Execution) -> None:
        self.experiment, self.execution = experiment, execution
        backbone, block = experiment.weights.backbone, experiment.mode.method.first_block
        self.federation = experiment.mode.method.federation
        # The compiler counts a loop's body once, so operations are counted on unrolled blocks.
        countable = replace(execution, precision="float32", unroll=True, attention=PLAIN, cpu_products=False)
        self.frozen, self._unrolled = (
            Frozen(jax.eval_shape(run.prepare, backbone), block) for run in (execution, countable)
        )
        self._counted: dict[Any, int] = {}

    def flops(self, key: Any, work: Callable[..., PyTree], *arguments: PyTree) -> int:
        """Of `work(frozen, *arguments)`."""
        if key not in self._counted:
            with jax.default_device(jax.local_devices(backend="cpu")[0]):
                lowered = jax.jit(work).lower(self._unrolled, *shapes_of(arguments))
                self._counted[key] = round((lowered.cost_analysis() or {}).get("flops", 0))
        return self._counted[key]

    def tables(self, *leading: int, with_variant: bool = False) -> Tables:
        tables: Any = {
            name: Shape((*leading, *entry.shape), entry.dtype)
            for name, entry in self.execution.kept.items()
            if with_variant or name != VARIANT_HIDDEN
        }
        return tables

    def client(self, *values: PyTree) -> Client:
        """`values` are a request's, with the client axis first."""
        fixed: Any = Shape((2,), np.uint32), Shape((), np.int32)
        return Client(
            *one_client((self.federation.class_mask, self.federation.task_classes)), *fixed, *one_client(values)
        )

    def feed(self, *leading: int, views: int = 0) -> Any:
        augment, image = self.federation.train.augment, stored_image_shape(self.experiment.data.training_images.shape)
        boxes = Shape((*leading, 4), np.float32) if augment == "crop" else None
        flips = None if augment == "none" else Shape(leading, bool)
        columns: Any = dict.fromkeys(("rows", "positions", "labels"), Shape(leading, np.int32))
        columns |= {"mask": Shape(leading, bool), "flips": flips, "boxes": boxes, "views": ((boxes, flips),) * views}
        columns["view_ids"] = Shape(leading, np.int32) if self.execution.views > 1 else None
        images: Any = None if "images" in self.execution.kept else Shape((*leading, *image), np.uint8)
        return Feed(**columns, images=images)

    def view_flops(self, variant: Any = None, values: PyTree = None) -> int:
        """Of filling the tables for all views of one image: the plain ones, or else that of a variant."""
        images = {name: table for name, table in self.tables(1).items() if name == "images"}
        own = self.client(None, None, values), self.feed(1)
        kept = self.execution.kept
        fills: Any = {VARIANT_HIDDEN: steps.hidden_views} if variant else {"query": steps.views_and_queries}
        if not variant and (self.federation.train.cached_queries or "query" not in kept):
            fills["hidden"] = steps.hidden_views
        return sum(
            kept[name].shape[0] * self.flops(name, fills[name], images, variant, own) for name in fills if name in kept
        )

    def test_flops(self, predictor: PyTree) -> tuple[int, int]:
        """Of one image's query, and of a prediction from that."""
        shape = self.experiment.weights.backbone.architecture
        image = Shape((1, shape.image_size, shape.image_size, 3), np.uint8)
        hidden, query = Shape((1, shape.tokens, shape.width), np.float32), Shape((1, shape.width), np.float32)
        inputs = Shape((1, *forward.input_shape(self.frozen.backbone, predictor)), np.float32)
        encoding = self.flops("encode", forward.encode, image) + self.flops("query_of", forward.query_of, hidden)
        return encoding, self.flops("predict", forward.predict, predictor, inputs, query, 0)

    def step_program(self, descent: Descent, client: Client, targets: Tables, views: int) -> Any:
        """A segment of training, as `VmapBackend` calls it."""
        carry = jax.eval_shape(steps.start_optimiser, None, None, descent, client)
        tables = self.tables(with_variant=descent.variant is not None) | targets
        return self._program(steps.descend, tables, descent, (client, carry), views)

    def sum_program(self, request: OverImages) -> Any:
        """A segment of a sum over images."""
        return self._program(steps.total, self.tables(), Fold(request.function), (self.client(request.own),))

    def _program(
        self, work: Callable[..., PyTree], tables: Tables, shared: PyTree, own: tuple[PyTree, ...], views: int = 0
    ) -> Any:
        run, devices = self.execution, self.execution.devices
        chunk, by_row = (devices.rows, run.lanes), devices.chunk_sharding()
        count, by_step = Shape((), np.int32), (run.segment_steps,)
        segment: Any = count, count, Shape(by_step, np.int32), Shape(by_step, bool)
        feed = self.feed(run.segment_steps, run.micro_batches, run.micro_batch, views=views)
        return over_clients.trace(
            work,
            devices,
            shapes_of(self.frozen, sharding=devices.sharding()),
            shapes_of(tables, devices.rows, run.capacity, sharding=by_row),
            shapes_of((shared, Segment(*segment)), sharding=devices.sharding()),
            (
                *shapes_of(own, *chunk, sharding=by_row),
                shapes_of(feed, *chunk, sharding=devices.chunk_sharding(4)),
            ),
        )


def shapes_of(tree: PyTree, *leading: int, sharding: Any = None) -> PyTree:
    return jax.tree.map(
        lambda leaf: Shape((*leading, *leaf.shape), leaf.dtype, sharding=sharding),
        jax.eval_shape(lambda same: same, tree),
    )


@dataclass
class _CountingBackend:
    tracer: Tracer
    costs: Costs
    variant_view_flops: int = 0
    traced: set[Any] = field(default_factory=set)

    def answer(self, request: Request) -> Reply:
        images = request.now.images[request.who]
        if isinstance(request, Minimise):
            self._count_training(request, images)
            if request.summarise:
                self._count_pass(summary := request.summary_pass(), images)
                if summary.purpose not in self.costs.programs:
                    self.costs.programs[summary.purpose] = self.tracer.sum_program(summary)
        elif isinstance(request, OverImages):
            self._count_pass(request, images.clip(max=1) if request.once else images)
        return ShapesBackend(self.tracer.federation).answer(request)

    def _count_pass(self, request: OverImages, images: np.ndarray) -> None:
        tracer, purpose = self.tracer, request.purpose
        arguments = tracer.tables(1), request.function, (tracer.client(request.own), tracer.feed(1))
        self.costs.flops[purpose] += int(images.sum()) * tracer.flops(purpose, _apply, *arguments)

    def _count_training(self, request: Minimise, images: np.ndarray) -> None:
        tracer, run, costs, purpose = self.tracer, self.tracer.execution, self.costs, request.purpose
        descent = Descent.of(request, tracer.federation.train, run.pads_to_variant)
        recipe, has_variant = request.recipe, request.variant is not None
        client = tracer.client(request.own, request.params, request.variant_values)
        own, tables = (client, tracer.feed(1, views=request.views)), tracer.tables(1, with_variant=has_variant)
        targets, kind = dict[str, Any](), (purpose, type(request.objective))  # A later phase may have another loss.
        if has_variant:
            self.variant_view_flops = tracer.view_flops(request.variant, request.variant_values)
        if run.keeps_targets(recipe.epochs, has_variant):
            teaching = tracer.flops((kind, "teacher"), steps.targets, tables, descent, own)
            costs.flops[purpose] += int(images.sum()) * run.views * teaching
            said = jax.eval_shape(steps.targets, tracer.frozen, tables, descent, own)
            targets = {name: Shape((run.views, *leaf.shape[1:]), leaf.dtype) for name, leaf in said.items()}

        batches = -(-images // run.batch_size)
        step_counts = batches * recipe.epochs if recipe.steps is None else np.full_like(batches, recipe.steps)
        for on_variant, share in (False, 1 - request.variant_share), (True, request.variant_share):
            if share:
                gradient = partial(_gradient, on_variant=on_variant)
                per_image = tracer.flops((kind, on_variant), gradient, tables | shapes_of(targets, 1), descent, own)
                costs.flops[purpose] += round(share * per_image * (images * step_counts / batches).sum())
        costs.steps[purpose] += int(step_counts.sum())
        if kind not in self.traced:
            self.traced.add(kind)
            costs.programs[purpose] = tracer.step_program(descent, client, targets, request.views)


def _apply(frozen: Frozen, tables: Tables, function: Callable[..., PyTree], own: tuple[Client, Feed]) -> PyTree:
    return function(frozen.backbone, own[0].own, observe(frozen, tables, *own))


def _gradient(frozen: Frozen, tables: Tables, descent: Descent, own: tuple[Client, Feed], on_variant: bool) -> PyTree:
    client, feed = own
    return steps.gradient(frozen, tables, descent, client, client.start, feed, {"mean": feed.mask * 1.0}, on_variant)
