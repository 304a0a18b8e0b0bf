"""Chooses how a run executes, from its size and its devices' memory. `runtime.*` overrides each choice."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct as Shape

from c2prompt_jax.backbone.attention import PLAIN, Kernel
from c2prompt_jax.backbone.vit import Architecture, Backbone
from c2prompt_jax.backends.vmap.inputs import VARIANT_HIDDEN, stored_image_shape
from c2prompt_jax.backends.vmap.mesh import Devices, chunks_of
from c2prompt_jax.base.arrays import size_in_bytes
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import device_memory
from c2prompt_jax.base.settings import RuntimeSettings, TrainSettings
from c2prompt_jax.scenarios.plan import Plan

_PROMPT_TOKENS = 32  # An allowance for what a method adds to the sequence.
_KEPT_SHARE, _WORKING_SHARE, _CLIENT_SHARE = 0.35, 0.45, 0.2  # Shares of a device's memory, less the weights.
_TRAINED_COPIES = 9  # The start, two gradients, and the parameters with Adam's two moments before and after a call.
_MOST_LANES, _MOST_STEPS, _MOST_TEST_IMAGES = 64, 16, 256
_CPU_ACTIVATIONS = 2**21  # Tokens times width in one pass. Past this a CPU gains nothing, and leaves its caches.
_CPU_SEGMENT_FLOPS, _SEGMENT_BYTES = 5e11, 2**28  # Per call, so that progress shows and Ctrl-C is heard.
_QUERY_BATCH, _QUERY_STEPS = 256, 32  # For work on kept queries alone, which is bound by the calls and not by memory.
# NVIDIA's from 8.0 (Ampere) on, and AMD's CDNA and, from gfx1100 on, RDNA.
_BFLOAT16_GPUS = re.compile(r"([89]|\d\d+)\.|gfx(908|90a|9[4-9]\w|1[1-9]\w\w)")
_UNROLL_FLOPS = {"cpu": 4e13}  # From where faster steps repay slower compilation.


class Workload(NamedTuple):
    plan: Plan
    train: TrainSettings
    architecture: Architecture
    image_shape: tuple[int, int]  # Of a stored training image.
    first_block: int
    variant_tokens: int  # Those that an input variant adds before the first block, which training may reach.
    largest_test: int
    trained_bytes: int = 0  # Of the parameters that one client trains.
    own_bytes: int = 0  # Of one client's other values.


@dataclass(frozen=True)
class Execution:
    devices: Devices
    precision: str
    unroll: bool
    remat: bool
    lanes: int  # Clients vmapped in each row of the mesh.
    batch_size: int
    micro_batch: int
    segment_steps: int
    query_batch: int  # The most images of a client in one pass over kept queries.
    capacity: int  # Training images that a row holds at once.
    views: int  # How many ways a training image can look, or 0 if there is no end to them.
    kept: dict[str, Shape]  # The tables that stay on the devices, and an image's entry in each.
    feature_batch: int  # Images that one device takes through the backbone without gradients.
    test_batch: int
    query_test_batch: int  # For a model that reads only queries.
    test_bytes: float  # Left for kept results of test images, over all devices.
    attention: Kernel = PLAIN
    cpu_products: bool = False
    # Whether plain steps are padded to an input variant's length, so that the two kinds of step compile as one.
    pads_to_variant: bool = False

    def prepare(self, backbone: Backbone) -> Backbone:
        return backbone.prepared(self.precision, self.unroll, self.remat, self.attention, self.cpu_products)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.batch_size / self.micro_batch)

    @property
    def kept_bytes(self) -> int:
        return self.capacity * size_in_bytes(self.kept)

    def on_queries(self, batch_size: int | None = None) -> "Execution":
        """For work that never runs the backbone. A sum over images, which has no `batch_size`, takes large ones."""
        batch_size = batch_size or self.query_batch
        micro_batch = _round_up(_even_part(batch_size, self.query_batch), self.devices.mesh.size // self.devices.rows)
        return replace(self, batch_size=batch_size, micro_batch=micro_batch, segment_steps=_QUERY_STEPS)

    def keeps_targets(self, epochs: int, with_variant: bool) -> bool:
        """Whether asking the teacher once about every view is cheaper than asking at every step."""
        return "query" in self.kept and self.views > 0 and epochs > self.views * (2 if with_variant else 1)


def choose_precision(runtime: RuntimeSettings, device: jax.Device) -> str:
    if runtime.precision != "auto":
        return runtime.precision
    capability = str(getattr(device, "compute_capability", ""))
    return "bfloat16" if device.platform == "tpu" or _BFLOAT16_GPUS.match(capability) else "float32"


def choose_execution(work: Workload, runtime: RuntimeSettings, platform: str | None = None) -> Execution:
    """`platform` plans for another kind of device than those at hand."""
    plan, shape = work.plan, work.architecture
    devices = _choose_devices(work, runtime)
    device, columns = jax.local_devices()[0], devices.mesh.size // devices.rows
    platform, precision = platform or device.platform, choose_precision(runtime, device)
    item_bytes = 2 if precision == "bfloat16" else 4
    free = max(0.0, device_memory(runtime) - shape.parameters * item_bytes)
    client_bytes = _TRAINED_COPIES * work.trained_bytes + work.own_bytes
    fitting_clients = max(1, int(_CLIENT_SHARE * free / max(1, client_bytes)))
    free = min(free, max(0.0, free - client_bytes) / (1 - _CLIENT_SHARE))

    tokens = shape.tokens + _PROMPT_TOKENS
    block_bytes = tokens * _token_bytes(work, tokens, item_bytes, platform)
    backward_blocks = shape.depth - (0 if work.variant_tokens else work.first_block)
    remat = backward_blocks * block_bytes > _WORKING_SHARE * free if runtime.remat is None else runtime.remat
    image_bytes = 2 * block_bytes + backward_blocks * (4 * tokens * shape.width if remat else block_bytes)
    images = max(1, int(_WORKING_SHARE * free / image_bytes))
    if platform == "cpu":
        images = min(images, max(1, _CPU_ACTIVATIONS // (tokens * shape.width)))

    largest_holding = max(len(holding.rows) for holding in plan.holdings)
    batch_size = min(work.train.batch_size, largest_holding)
    most = runtime.micro_batch or max(1, images // (runtime.client_chunk or 1)) * columns
    micro_batch = _round_up(_even_part(batch_size, most), columns)
    lanes = runtime.client_chunk or _choose_lanes(
        plan, batch_size, devices.rows, min(images * columns // micro_batch, fitting_clients), platform
    )
    lanes = min(lanes, math.ceil(plan.clients / devices.rows))

    image_flops = 6 * shape.parameters * tokens
    step_bytes = lanes * batch_size * math.prod(work.image_shape) * 3
    steps = min(_MOST_STEPS, _SEGMENT_BYTES / step_bytes)
    if platform == "cpu":
        steps = min(steps, _CPU_SEGMENT_FLOPS / (lanes * batch_size * image_flops))
    run_flops = image_flops * image_steps(plan, work.train)

    capacity = max(_row_load(plan, phase, devices.rows) for phase in range(plan.phases))
    budget = _KEPT_SHARE * free if runtime.keep_gb is None else runtime.keep_gb * 1e9
    kept, budget = _choose_kept(work, precision, capacity, budget)
    feature_batch = _choose_feature_batch(images, platform, precision)
    return Execution(
        devices=devices,
        precision=precision,
        unroll=run_flops > _UNROLL_FLOPS.get(platform, 1e16) if runtime.unroll is None else runtime.unroll,
        remat=remat,
        lanes=lanes,
        batch_size=batch_size,
        micro_batch=micro_batch,
        segment_steps=max(2, int(steps)),
        query_batch=min(runtime.micro_batch or _QUERY_BATCH, largest_holding),
        capacity=capacity,
        views=work.train.view_count,
        kept=kept,
        feature_batch=feature_batch,
        test_batch=_round_up(_even_part(work.largest_test, feature_batch * devices.mesh.size), devices.mesh.size),
        query_test_batch=_round_up(_even_part(work.largest_test, _QUERY_BATCH * devices.mesh.size), devices.mesh.size),
        test_bytes=budget * devices.mesh.size,
    )


def _token_bytes(work: Workload, tokens: int, item_bytes: int, platform: str) -> int:
    """What a block keeps of one token for the backward pass, with a margin."""
    shape = work.architecture
    # XLA's GPU compiler keeps far less, unless it needs the projections' inputs for the gradients of their weights.
    if platform == "gpu" and work.trained_bytes < shape.parameters:
        return (4 * shape.width + shape.mlp_width) * item_bytes + 8 * shape.width + 4 * shape.heads * tokens
    return (5 * shape.width + 3 * shape.mlp_width) * item_bytes + 16 * shape.width + 12 * shape.heads * tokens


def _choose_feature_batch(training_images: int, platform: str, precision: str) -> int:
    if platform == "cpu" and precision == "bfloat16":  # Its products are so quick that leaving the caches shows.
        return min(_MOST_TEST_IMAGES, math.ceil(training_images / 3))
    return min(_MOST_TEST_IMAGES, training_images * (2 if platform == "cpu" else 4))


def image_steps(plan: Plan, train: TrainSettings) -> int:
    """How often the run trains on an image."""
    held = sum(
        len(plan.holdings[index].rows) for phase in range(plan.phases) for index in plan.holdings_in(phase).values()
    )
    return held * plan.rounds_per_phase * train.epochs


def padded_steps(plan: Plan, batch_size: int, rows: int, lanes: int) -> int:
    """The steps that all lanes take in one epoch of every phase, idle ones included."""
    total = 0
    for phase in range(plan.phases):
        steps = {
            client: math.ceil(len(plan.holdings[index].rows) / batch_size)
            for client, index in plan.holdings_in(phase).items()
        }
        total += sum(
            chunk.size * max(steps.get(client, 0) for client in chunk.flat) for chunk in chunks_of(steps, rows, lanes)
        )
    return total


def _choose_lanes(plan: Plan, batch_size: int, rows: int, fitting: int, platform: str) -> int:
    """The widest chunk that fits, and does not idle much more than clients taken one at a time."""
    slack = 1.05 if platform == "cpu" else 1.2
    allowed = max(slack * padded_steps(plan, batch_size, 1, 1), padded_steps(plan, batch_size, rows, 1))
    widths = range(max(1, min(fitting, _MOST_LANES, plan.clients)), 0, -1)
    return next(lanes for lanes in widths if padded_steps(plan, batch_size, rows, lanes) <= allowed)


def _choose_devices(work: Workload, runtime: RuntimeSettings) -> Devices:
    available, processes = jax.devices(), jax.process_count()
    count = runtime.devices or len(available)
    if count > len(available) or (processes > 1 and count < len(available)):
        raise C2PromptError(
            f"runtime.devices is {count}, but there are {len(available)}. Leave it unset to use them all."
        )
    options = [rows for rows in range(1, count + 1) if count % rows == 0]
    if runtime.client_shards and runtime.client_shards not in options:
        raise C2PromptError(
            f"runtime.client_shards is {runtime.client_shards}, but these devices allow only {options}."
        )

    def busy_share(rows: int) -> tuple[float, int]:
        batch = work.train.batch_size
        busy_rows = padded_steps(work.plan, batch, 1, 1) / padded_steps(work.plan, batch, rows, 1)
        return busy_rows * batch / _round_up(batch, count // rows), rows

    by_process = sorted(available[:count], key=lambda device: device.process_index)
    return Devices.of(by_process, runtime.client_shards or max(options, key=busy_share))


def _choose_kept(work: Workload, precision: str, capacity: int, budget: float) -> tuple[dict[str, Shape], float]:
    """The tables that fit the budget, the most valuable for their size first, and what is left of it."""
    shape, views, has_test_queries = work.architecture, work.train.view_count, work.train.query_view == "test"
    candidates = {
        "query": Shape((1 if has_test_queries else views, shape.width), jnp.float32),
        "images": Shape(stored_image_shape(work.image_shape), jnp.uint8),
    }
    if work.first_block:
        candidates["hidden"] = Shape((views, shape.tokens, shape.width), precision)
    if work.first_block and work.variant_tokens:
        candidates[VARIANT_HIDDEN] = Shape((views, shape.tokens + work.variant_tokens, shape.width), precision)
    kept = {}
    for name, entry in candidates.items():
        is_required = name == "query" and has_test_queries  # A step is not given the test view to compute it from.
        if 0 < (size := capacity * size_in_bytes(entry)) <= budget or is_required:
            kept[name] = entry
            budget = max(0.0, budget - size)
    return kept, budget


def _row_load(plan: Plan, phase: int, rows: int) -> int:
    load: Counter[int] = Counter()
    for client, index in plan.holdings_in(phase).items():
        load[client % rows] += len(plan.holdings[index].rows)
    return max(load.values(), default=0)


def _even_part(size: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return math.ceil(size / math.ceil(size / most))


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
