"""One request, cut into chunks of clients and segments of steps whose shapes never change."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backends.vmap import batches, tracing
from c2prompt_jax.backends.vmap.batches import Schedule
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.inputs import Client, Feed, Segment
from c2prompt_jax.backends.vmap.mesh import chunks_of, over_clients
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.base.seeds import key_data_for, random_for
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.requests import Minimise, OverImages

Segments = Iterator[tuple[Segment, Feed]]


class Job:
    """Loads as much of the clients' images as the request reads, and draws their batches.

    Attributes:
        schedules: For each client that has work, its batches and then any further views of them.
        clients: Everyone's values, on the host.
    """

    def __init__(
        self,
        request: OverImages | Minimise,
        cache: DeviceCache,
        federation: Federation,
        report: Callable[[float], None],
    ) -> None:
        self._request, self._cache, self._federation, self._report = request, cache, federation, report
        self._training = training = request if isinstance(request, Minimise) else None
        self._seed_label = training.seed_label if training else request.purpose
        self.execution, self.devices, self.backbone = cache.execution, cache.execution.devices, cache.frozen.backbone
        self.reads_pixels = "query" not in self.execution.kept or tracing.reads_pixels(
            self.backbone, request, self.execution.micro_batch
        )
        if not self.reads_pixels:
            self.execution = self.execution.on_queries(self.execution.batch_size if training else None)

        present = np.flatnonzero(request.who).tolist()
        cache.assign(request.now.holding_ids, present)
        self.schedules = {client: drawn for client in present if (drawn := self._draw(client))}
        self.clients = self._client_values()
        variant = training.variant if training else None
        if self.reads_pixels or not cache.train.cached_queries:
            cache.load_pixels(present, self.clients, variant, request.unlabelled)
        self.tables = cache.tables_for(variant, self.reads_pixels)

    def step_count(self, client: int) -> int:
        return len(self.schedules[client][0].positions) if client in self.schedules else 0

    def image_count(self, client: int) -> int:
        return int(self.schedules[client][0].positions.max()) + 1 if client in self.schedules else 0

    def chunks(self, lanes: int) -> Iterator[tuple[np.ndarray, Client, Segments]]:
        """Each chunk [row, lane], its clients' values on the devices, and its segments."""
        chunks = chunks_of({client: self.step_count(client) for client in self.schedules}, self.devices.rows, lanes)
        lengths = [max(map(self.step_count, chunk.flat)) for chunk in chunks]

        def reported(chunk: np.ndarray, done: int) -> Segments:
            for segment, feed in self.segments(chunk):
                yield segment, feed
                self._report((done + int(segment.first_step) + int(segment.steps)) / sum(lengths))

        for position, chunk in enumerate(chunks):
            # An idle lane borrows a real client's values, so that it computes nothing that is not finite.
            own = take(self.clients, np.where(chunk < 0, chunk.max(), chunk))
            placed = self.devices.put(own, self.devices.chunk_sharding())
            yield chunk, placed, reported(chunk, sum(lengths[:position]))

    def segments(self, chunk: np.ndarray) -> Segments:
        length, size = max(map(self.step_count, chunk.flat)), self.execution.segment_steps
        on_variant = self._variant_steps(length + size)
        for start in range(0, length, size):
            feed, mask = self._feed(chunk, start)
            micro_batches = mask.any(axis=(0, 1, 4)).sum(-1, dtype=np.int32)
            steps = np.int32(start), np.int32(min(size, length - start)), micro_batches
            yield Segment(*self.devices.put((*steps, on_variant[start : start + size]))), feed

    def run(self, work: Callable[..., PyTree], shared: PyTree, own: PyTree, reads_images: bool = True) -> PyTree:
        """One of `steps`' functions, over a chunk."""
        tables = self.tables if reads_images else {}
        return jax.block_until_ready(over_clients(work, self.devices, self._cache.frozen, tables, shared, own))

    def _position(self, client: int) -> batches.Position:
        number = self._cache.seed_numbers.first_client + client
        return self._federation.seed, self._seed_label, self._request.now.number, number

    def _draw(self, client: int) -> list[Schedule]:
        request, held, train = self._request, self._cache.held[client], self._federation.train
        key, batch_size = self._position(client), self.execution.batch_size
        if isinstance(request, Minimise):
            recipe = request.recipe
            first = batches.draw_schedule(key, held.shapes, train, batch_size, recipe.epochs, recipe.steps)
            return [first, *(batches.other_view(first, key, view, held.shapes, train) for view in range(request.views))]
        if not len(shapes := held.shapes[: held.arriving if request.arriving else None]):
            return []
        shapes = shapes[:1] if request.once else shapes
        one_pass = batches.draw_schedule(key, shapes, train, batch_size, 1)
        return [one_pass if request.augment else batches.without_augmentation(one_pass, shapes)]

    def _client_values(self) -> Client:
        request, federation, training = self._request, self._federation, self._training
        keys, step_counts = np.zeros((federation.clients, 2), np.uint32), np.ones(federation.clients, np.int32)
        for client in self.schedules:
            keys[client] = key_data_for(*self._position(client))
            step_counts[client] = self.step_count(client)
        of_task = take((federation.class_mask, federation.task_classes), request.now.task_ids)
        trained = (training.params, training.variant_values) if training else ()
        values: Any = *of_task, keys, step_counts, request.own, *trained
        return Client(*jax.tree.map(np.asarray, values))

    def _variant_steps(self, count: int) -> np.ndarray:
        """One draw for all clients: a draw for each would make vmap run both branches."""
        if self._training is None or self._training.variant is None:
            return np.zeros(count, bool)
        purpose = f"{self._seed_label} {self._training.variant.name}"
        random = random_for(self._federation.seed, purpose, self._request.now.number)
        return random.uniform(size=count) < self._training.variant_share

    def _feed(self, chunk: np.ndarray, start: int) -> tuple[Feed, np.ndarray]:
        """A segment's examples on the devices, and their mask on the host: [row, lane, step, micro-batch, B]."""
        run, views = self.execution, []
        shape = (*chunk.shape, run.segment_steps, run.micro_batches, run.micro_batch)
        for view in range(1 + (self._training.views if self._training else 0)):
            of_lanes = [self.schedules[client][view] if client >= 0 else None for client in chunk.flat]
            padded, mask = batches.window(of_lanes, start, run.segment_steps, run.micro_batches * run.micro_batch)
            views.append(Schedule(*(array.reshape(*shape, *array.shape[3:]) for array in padded)))
        mask = mask.reshape(shape)
        return self._cache.feed(chunk, views, mask, self._request.unlabelled, self.reads_pixels), mask
