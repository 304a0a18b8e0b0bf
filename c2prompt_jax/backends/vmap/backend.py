"""The operations that methods build on, run over chunks of clients."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.backends.journal import Journal, Ledger
from c2prompt_jax.backends.shapes import RehearsedClients
from c2prompt_jax.backends.vmap import steps, tracing
from c2prompt_jax.backends.vmap.batches import Schedule, draw_schedule
from c2prompt_jax.backends.vmap.device_cache import ClientImages, DeviceCache
from c2prompt_jax.backends.vmap.mesh import chunks_of, over_clients
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.backends.vmap.steps import Client, Descent, Feed, Fold, Segment
from c2prompt_jax.base.arrays import PyTree, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.seeds import random_for
from c2prompt_jax.methods.interface import Federation, LabelTokens, Objective, Recipe, Round, Trained


class _Job(NamedTuple):
    """One operation, ready to run."""

    purpose: str
    clients: Client  # Everyone's values, on the host.
    stocks: dict[int, ClientImages]  # The images of those who take part.
    pixels: bool  # Whether it reads more of an image than its kept query.
    execution: Execution
    tables: steps.Tables


class VmappedClients(Ledger):
    """Implements `methods.interface.Clients` for one round."""

    def __init__(self, shelf: DeviceCache, federation: Federation, now: Round, journal: Journal) -> None:
        super().__init__(now, journal)
        self._shelf, self._federation = shelf, federation
        self._nobody = RehearsedClients(shelf.frozen.backbone, federation, now, journal)
        self._execution, self._devices = shelf.execution, shelf.execution.devices

    def sum(
        self,
        purpose: str,
        function: Callable[..., PyTree],
        own: PyTree = None,
        who: np.ndarray | None = None,
        combine: Callable[[PyTree, PyTree], PyTree] | None = None,
        arriving: bool = False,
    ) -> PyTree:
        if not self._taking_part(who).any():
            return self._nobody.sum(purpose, function, own)
        fold, totals = self._devices.put(Fold(steps.as_pytree(function), combine or steps.add)), None
        with self._working(purpose, who, Client(self._class_masks(), own), fold) as job:
            if not (schedules := self._one_pass(job, arriving)):
                return self._nobody.sum(purpose, function, own)
            for chunk, client, segments in self._chunks(job, schedules, self._execution.lanes):
                so_far = None
                for segment, feed in segments:
                    part = self._run(steps.total, job.tables, (fold, segment), (client, feed))
                    so_far = part if so_far is None else self._run(steps.join_totals, {}, fold, (so_far, part))
                totals = self._collect(totals, chunk, so_far)
        return totals

    def pool(
        self, purpose: str, function: Callable[..., PyTree], own: PyTree = None, who: np.ndarray | None = None
    ) -> PyTree:
        fold, total = self._devices.put(Fold(steps.as_pytree(function), steps.add)), None
        who = self._now.joining if who is None else who
        with self._working(purpose, who, Client(self._class_masks(), own), fold) as job:
            if not (schedules := self._one_pass(job, arriving=True)):
                return self._nobody.pool(purpose, function, own)
            for _, client, segments in self._chunks(job, schedules, lanes=1):
                for segment, feed in segments:
                    part = self._run(steps.total, job.tables, (fold, segment), (client, feed))
                    part = jax.tree.map(lambda leaf: leaf.sum((0, 1), dtype=float), self._devices.fetch(part))
                    total = part if total is None else jax.tree.map(np.add, total, part)
        return total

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
        if not self._taking_part(who).any():
            return self._nobody.minimise(purpose, objective, params, recipe, own)
        tokens, probability = label_tokens or (None, 0.0)
        descent = self._devices.put(Descent(objective, recipe.learning_rate, recipe.optimizer))
        with self._working(purpose, who, Client(self._class_masks(), own, params, tokens), descent) as job:
            shapes = {client: stock.shapes for client, stock in job.stocks.items()}
            schedules = self._schedules(job, shapes, recipe.epochs, recipe.steps)
            return self._descend(job, descent, recipe.epochs, schedules, probability)

    def _descend(
        self, job: _Job, descent: Descent, epochs: int, schedules: dict[int, Schedule], token_probability: float
    ) -> Trained:
        purpose, clients, tables = job.purpose, job.clients, job.tables
        if job.pixels and self._execution.keeps_targets(epochs, with_tokens=clients.label_tokens is not None):
            tables = tables | self._shelf.targets(descent.objective, list(schedules), clients)

        trained, tallies = jax.tree.map(np.array, clients.start), None
        mean_losses = np.zeros(self._federation.clients, np.float32)
        for chunk, client, segments in self._chunks(job, schedules, self._execution.lanes, token_probability):
            carry, tally, losses = self._run(steps.start_optimiser, {}, descent, client.start), None, []
            for segment, feed in segments:
                carry, by_step, part = self._run(steps.descend, tables, (descent, segment), (client, carry, feed))
                by_step, part = self._devices.fetch((by_step, part))
                self._check_losses(purpose, chunk, by_step)
                losses.append(by_step)
                tally = part if tally is None else jax.tree.map(np.add, tally, part)
            trained, tallies = self._collect(trained, chunk, carry[0]), self._collect(tallies, chunk, tally)
            for lane, index in np.ndenumerate(chunk):
                if index >= 0:
                    mean_losses[index] = self._log(
                        purpose, int(index), take(losses, lane), len(schedules[index].positions)
                    )
        return Trained(trained, tallies, jnp.asarray(mean_losses))

    def _class_masks(self) -> PyTree:
        return self._federation.class_mask[self._now.task_ids]

    @contextmanager
    def _working(self, purpose: str, who: np.ndarray | None, clients: Client, work: Fold | Descent) -> Iterator[_Job]:
        """Times the work, and loads as much of the images of those who take part as it reads."""
        who, clients, started = self._taking_part(who), jax.tree.map(np.asarray, clients), time.monotonic()
        self._journal.on_progress(purpose, 0)
        shelf, execution = self._shelf, self._execution
        pixels = "query" not in execution.kept or tracing.in_work(shelf.frozen, work, take(clients, 0))
        if not pixels:
            execution = execution.on_queries(execution.batch_size if isinstance(work, Descent) else None)
        shelf.restock(self._now.holding_ids, who, clients, pixels)
        stocks = {client: shelf.stock[client] for client in np.flatnonzero(who).tolist()}
        yield _Job(purpose, clients, stocks, pixels, execution, shelf.tables_for(clients, pixels) if stocks else {})
        self._journal.seconds[purpose] = self._journal.seconds.get(purpose, 0) + time.monotonic() - started

    def _one_pass(self, job: _Job, arriving: bool) -> dict[int, Schedule]:
        shapes = {client: stock.shapes[: stock.arriving if arriving else None] for client, stock in job.stocks.items()}
        return self._schedules(job, {client: own for client, own in shapes.items() if len(own)}, 1)

    def _schedules(
        self, job: _Job, shapes: dict[int, np.ndarray], epochs: int, step_count: int | None = None
    ) -> dict[int, Schedule]:
        seed, train, purpose, batch_size = (
            self._federation.seed,
            self._federation.train,
            job.purpose,
            job.execution.batch_size,
        )
        return {
            client: draw_schedule((seed, purpose, self._now.number, client), own, train, batch_size, epochs, step_count)
            for client, own in shapes.items()
        }

    def _chunks(
        self, job: _Job, schedules: dict[int, Schedule], lanes: int, token_probability: float = 0.0
    ) -> Iterator[tuple[np.ndarray, Client, Iterator[tuple[Segment, Feed]]]]:
        """Each chunk, its clients' own values, and its steps in segments of a fixed shape."""
        lengths = {client: len(schedule.positions) for client, schedule in schedules.items()}
        chunks = chunks_of(lengths, self._devices.rows, lanes)
        chunk_lengths = [max(lengths.get(client, 0) for client in chunk.flat) for chunk in chunks]
        purpose, size = job.purpose, job.execution.segment_steps
        # One draw for all clients: a draw for each would make vmap run both branches.
        random = random_for(self._federation.seed, f"{purpose} with tokens", self._now.number)
        with_tokens = random.uniform(size=max(chunk_lengths) + size) < token_probability

        def segments(chunk: np.ndarray, length: int, done: int) -> Iterator[tuple[Segment, Feed]]:
            for start in range(0, length, size):
                positions, flips, boxes = _window(
                    job.execution, [schedules.get(client) for client in chunk.flat], chunk.shape, start
                )
                micro_batches = (positions >= 0).any(axis=(0, 1, 4)).sum(-1, dtype=np.int32)
                segment = Segment(
                    *self._devices.put(
                        (np.int32(min(size, length - start)), micro_batches, with_tokens[start : start + size])
                    )
                )
                yield segment, self._shelf.feed(chunk, positions, flips, boxes, job.pixels)
                self._journal.on_progress(purpose, (done + min(start + size, length)) / sum(chunk_lengths))

        for position, (chunk, length) in enumerate(zip(chunks, chunk_lengths, strict=True)):
            # An idle lane borrows a real client's values, so that it computes nothing that is not finite.
            own = self._devices.put(
                take(job.clients, np.where(chunk < 0, chunk.max(), chunk)), self._devices.chunk_sharding()
            )
            yield chunk, own, segments(chunk, length, sum(chunk_lengths[:position]))

    def _run(self, work: Callable[..., PyTree], tables: steps.Tables, shared: PyTree, own: PyTree) -> PyTree:
        return jax.block_until_ready(over_clients(work, self._devices, self._shelf.frozen, tables, shared, own))

    def _collect(self, by_client: PyTree, chunk: np.ndarray, by_lane: PyTree) -> PyTree:
        """Writes a chunk's results to its clients' rows of `by_client`, which starts as zeros if it is None."""
        by_lane = jax.tree.map(lambda leaf: self._devices.fetch(leaf) if isinstance(leaf, jax.Array) else leaf, by_lane)
        if by_client is None:
            by_client = jax.tree.map(
                lambda leaf: np.zeros((self._federation.clients, *leaf.shape[2:]), leaf.dtype), by_lane
            )
        for everyone, lanes in zip(jax.tree.leaves(by_client), jax.tree.leaves(by_lane), strict=True):
            everyone[chunk[chunk >= 0]] = lanes[chunk >= 0]
        return by_client

    def _check_losses(self, purpose: str, chunk: np.ndarray, losses: dict[str, np.ndarray]) -> None:
        for name, values in losses.items():
            if len(failed := chunk[(chunk >= 0) & ~np.isfinite(values).all(-1)]):
                raise C2PromptError(
                    f"The {name} loss of client {failed[0]} is not finite, during {purpose} "
                    f"in round {self._now.number}. Lower the learning rate, in a new work directory."
                )

    def _log(self, purpose: str, client: int, segments: list[dict[str, np.ndarray]], step_count: int) -> float:
        """Records a client's losses by step, and returns their mean."""
        losses = {name: np.concatenate([segment[name] for segment in segments])[:step_count] for name in segments[0]}
        total = np.sum(list(losses.values()), axis=0)
        by_step = {
            name: [float(f"{value:.6g}") for value in values] for name, values in {"loss": total, **losses}.items()
        }
        task = int(self._now.task_ids[client])
        self._journal.losses.append(
            {"round": self._now.number, "purpose": purpose, "client": client, "task": task, **by_step}
        )
        return float(total.mean())


def _window(
    execution: Execution, schedules: list[Schedule | None], chunk_shape: tuple[int, ...], start: int
) -> Schedule:
    """A segment of the lanes' schedules, padded to [row, lane, step, micro-batch, B]."""
    size, parts, micro_batch = execution.segment_steps, execution.micro_batches, execution.micro_batch
    shape = (len(schedules), size, parts * micro_batch)
    window = Schedule(np.full(shape, -1), np.zeros(shape, bool), np.ones((*shape, 4)))
    for lane, schedule in enumerate(schedules):
        for padded, array in zip(window, schedule or (), strict=False):
            part = array[start : start + size]
            padded[lane, : len(part), : part.shape[1]] = part
    return Schedule(*(array.reshape(*chunk_shape, size, parts, micro_batch, *array.shape[3:]) for array in window))
