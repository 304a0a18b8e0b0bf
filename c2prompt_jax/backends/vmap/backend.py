"""The backend of simulated clients, which does each request's work over chunks of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.backends.vmap import steps, tracing
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.evaluation import Evaluator
from c2prompt_jax.backends.vmap.inputs import Client
from c2prompt_jax.backends.vmap.job import Job, Segments
from c2prompt_jax.backends.vmap.replies import TrainedByClient, TrainedSum, collect
from c2prompt_jax.backends.vmap.steps import Descent, Fold
from c2prompt_jax.base.arrays import PyTree, in_float64, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.methods.context import Federation
from c2prompt_jax.methods.requests import (
    Evaluate,
    Map,
    Mapped,
    Minimise,
    OverImages,
    Pool,
    Reply,
    Request,
    Sum,
    Trained,
)


@dataclass(frozen=True)
class VmapBackend:
    cache: DeviceCache
    evaluator: Evaluator
    federation: Federation
    journal: Journal

    def answer(self, request: Request) -> Reply:
        report, started = partial(self.journal.on_progress, request.purpose), time.monotonic()
        if isinstance(request, Evaluate):
            return Reply(self.evaluator.evaluate(request, report), request.who)
        assert isinstance(request, OverImages | Minimise)
        report(0)
        job = Job(request, self.cache, self.federation, report) if request.who.any() else None
        if job is None or not job.schedules:
            return ShapesBackend(self.federation).answer(request)
        work: dict[type, Callable[..., PyTree]] = {Sum: _sum, Pool: _pool, Map: _map, Minimise: self._minimise}
        values = work[type(request)](job, request)
        self.journal.spent(request.purpose, time.monotonic() - started)
        return Reply(values, request.who)

    def _minimise(self, job: Job, request: Minimise) -> Trained:
        descent, summarise = self._prepare_descent(job, request), self._prepare_summary(request)
        results = TrainedByClient(job) if request.update_weights is None else TrainedSum(job, request, self.federation)
        mean_losses = np.zeros(len(request.who), np.float32)
        for chunk, client, segments in job.chunks(job.execution.lanes):
            carry, tally, losses = job.run(steps.start_optimiser, descent, client, reads_images=False), None, []
            for segment, feed in segments:
                carry, by_step, part = job.run(steps.descend, (descent, segment), (client, carry, feed))
                by_step, part = job.devices.fetch((by_step, part))
                _check_losses(request, chunk, by_step)
                losses.append(by_step)
                tally = part if tally is None else jax.tree.map(np.add, tally, part)
            params = carry[0]
            del carry  # The optimiser's state makes room for the summary.
            if summarise:
                tally = summarise(chunk, client._replace(own=(params, client.own), start=None))
            results.add(chunk, job.devices.fetch(params), tally)
            del params, tally
            for lane in map(tuple, np.argwhere(chunk >= 0)):
                index = int(chunk[lane])
                by_term = jax.tree.map(lambda *parts: np.concatenate(parts), *take(losses, lane))
                mean_losses[index] = self.journal.log(request, index, take(by_term, slice(job.step_count(index))))
        return Trained(results.params, results.tally, jnp.asarray(mean_losses))

    def _prepare_summary(self, request: Minimise) -> Callable[[np.ndarray, Client], PyTree] | None:
        """From a chunk and its trained clients, which stay on the devices, to their summaries."""
        if not request.summarise:
            return None
        job = Job(summary := request.summary_pass(), self.cache, self.federation, lambda share: None)
        fold = _fold(job, summary)
        return lambda chunk, client: _total(job, fold, client, job.segments(chunk))

    def _prepare_descent(self, job: Job, request: Minimise) -> Descent:
        """Also has the teacher judge every view once, where that is cheaper than asking it at every step."""
        unmasked = tracing.unmasked_leaves(job.backbone, request, job.execution.micro_batch)
        descent = Descent.of(request, self.federation.train, job.execution.pads_to_variant)
        descent = job.devices.put(replace(descent, unmasked_tally=unmasked))
        is_cheaper = job.reads_pixels and job.execution.keeps_targets(
            request.recipe.epochs, request.variant is not None
        )
        if is_cheaper and not tracing.teacher_varies(job.backbone, request, job.execution.micro_batch):
            job.tables |= self.cache.targets(descent, list(job.schedules), job.clients, request.unlabelled)
        return descent


def _fold(job: Job, request: OverImages, combine: Callable[[PyTree, PyTree], PyTree] | None = None) -> Fold:
    unmasked = () if combine else tracing.unmasked_leaves(job.backbone, request, job.execution.micro_batch)
    fold: Fold = job.devices.put(Fold(request.function, combine, unmasked))
    return fold


def _sum(job: Job, request: Sum) -> PyTree:
    fold, totals = _fold(job, request, request.combine), None
    for chunk, client, segments in job.chunks(job.execution.lanes):
        totals = collect(totals, job, chunk, _total(job, fold, client, segments))
    return totals


def _total(job: Job, fold: Fold, client: Client, segments: Segments) -> PyTree:
    so_far = None
    for segment, feed in segments:
        part = job.run(steps.total, (fold, segment), (client, feed))
        so_far = part if so_far is None else job.run(steps.join_totals, fold, (so_far, part), reads_images=False)
    assert so_far is not None
    return job.devices.fetch(so_far[1])


def _pool(job: Job, request: Pool) -> PyTree:
    fold, total = _fold(job, request), None
    for chunk, client, segments in job.chunks(lanes=1):
        parts = (
            job.devices.fetch(job.run(steps.total, (fold, segment), (client, feed))[1]) for segment, feed in segments
        )
        if request.limit:
            by_lane = reduce(_added, map(in_float64, parts))
            parts = (request.limit(take(by_lane, tuple(lane))) for lane in np.argwhere(chunk >= 0))
        else:
            parts = (jax.tree.map(lambda leaf: leaf.sum((0, 1), dtype=float), part) for part in parts)
        total = reduce(_added, parts, total)
    return total


def _added(total: PyTree, part: PyTree) -> PyTree:
    return part if total is None else jax.tree.map(np.add, total, part)


def _map(job: Job, request: Map) -> Mapped:
    images = np.array([job.image_count(client) for client in range(len(request.who))])
    fold, values, mask = job.devices.put(Fold(request.function)), None, np.arange(images.max()) < images[:, None]
    for chunk, client, segments in job.chunks(job.execution.lanes):
        for segment, feed in segments:
            found = job.run(steps.mapped, (fold, segment), (client, feed))
            found, positions, real = job.devices.fetch((found, feed.positions, feed.mask))
            if any(leaf.shape[: real.ndim] != real.shape for leaf in jax.tree.leaves(found)):
                raise C2PromptError(f"The function of {request.purpose!r} must give a result for each image, [B, ...].")
            if values is None:
                values = jax.tree.map(lambda leaf: np.zeros(mask.shape + leaf.shape[5:], leaf.dtype), found)
            owners = np.broadcast_to(chunk[..., None, None, None], real.shape)
            for table, leaf in zip(jax.tree.leaves(values), jax.tree.leaves(found), strict=True):
                table[owners[real], positions[real]] = leaf[real]
    return Mapped(values, jnp.asarray(mask))


def _check_losses(request: Request, chunk: np.ndarray, losses: dict[str, np.ndarray]) -> None:
    for name, values in losses.items():
        if len(failed := chunk[(chunk >= 0) & ~np.isfinite(values).all(-1)]):
            raise C2PromptError(
                f"The {name} loss of client {failed[0]} is not finite, during {request.purpose} "
                f"in round {request.now.number}. Lower the learning rate, in a new work directory."
            )
