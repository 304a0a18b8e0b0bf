"""The backend of simulated clients, which does each request's work over chunks of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.backends.vmap import steps, tracing
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.evaluation import Evaluator
from c2prompt_jax.backends.vmap.job import Job
from c2prompt_jax.backends.vmap.steps import Descent, Fold
from c2prompt_jax.base.arrays import PyTree, take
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
        descent, weights = self._prepare_descent(job, request), request.update_weights
        if weights is None:
            trained = jax.tree.map(np.array, job.clients.start)
        else:
            trained = jax.tree.map(np.zeros_like, take(job.clients.start, 0))
        tallies, mean_losses = None, np.zeros(len(request.who), np.float32)
        for chunk, client, segments in job.chunks(job.execution.lanes):
            carry, tally, losses = job.run(steps.start_optimiser, descent, client, reads_images=False), None, []
            for segment, feed in segments:
                carry, by_step, part = job.run(steps.descend, (descent, segment), (client, carry, feed))
                by_step, part = job.devices.fetch((by_step, part))
                _check_losses(request, chunk, by_step)
                losses.append(by_step)
                tally = part if tally is None else jax.tree.map(np.add, tally, part)
            params, tallies = job.devices.fetch(carry[0]), _collect(tallies, job, chunk, tally)
            if weights is None:
                _collect(trained, job, chunk, params)
            for lane in map(tuple, np.argwhere(chunk >= 0)):
                index = int(chunk[lane])
                by_term = jax.tree.map(lambda *parts: np.concatenate(parts), *take(losses, lane))
                mean_losses[index] = self.journal.log(request, index, take(by_term, slice(job.step_count(index))))
                if weights is not None and weights[index]:
                    add = partial(_add_update, float(weights[index]))
                    trained = jax.tree.map(add, trained, take(params, lane), take(job.clients.start, index))
        return Trained(trained, tallies, jnp.asarray(mean_losses))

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
        so_far = None
        for segment, feed in segments:
            part = job.run(steps.total, (fold, segment), (client, feed))
            so_far = part if so_far is None else job.run(steps.join_totals, fold, (so_far, part), reads_images=False)
        assert so_far is not None
        totals = _collect(totals, job, chunk, job.devices.fetch(so_far[1]))
    return totals


def _pool(job: Job, request: Pool) -> PyTree:
    fold, total = _fold(job, request), None
    for _, client, segments in job.chunks(lanes=1):
        for segment, feed in segments:
            part = job.devices.fetch(job.run(steps.total, (fold, segment), (client, feed))[1])
            part = jax.tree.map(lambda leaf: leaf.sum((0, 1), dtype=float), part)
            total = part if total is None else jax.tree.map(np.add, total, part)
    return total


def _map(job: Job, request: Map) -> Mapped:
    images = request.now.class_counts.sum(1) * request.who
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


def _collect(by_client: PyTree, job: Job, chunk: np.ndarray, by_lane: PyTree) -> PyTree:
    """Writes a chunk's results to its clients' rows of `by_client`, which starts as zeros if it is None."""
    if by_client is None:
        clients = len(job.clients.class_mask)
        by_client = jax.tree.map(lambda leaf: np.zeros((clients, *leaf.shape[2:]), leaf.dtype), by_lane)
    for everyone, lanes in zip(jax.tree.leaves(by_client), jax.tree.leaves(by_lane), strict=True):
        everyone[chunk[chunk >= 0]] = lanes[chunk >= 0]
    return by_client


def _add_update(weight: float, total: np.ndarray, trained: np.ndarray, start: np.ndarray) -> np.ndarray:
    return total + weight * (trained - start)


def _check_losses(request: Request, chunk: np.ndarray, losses: dict[str, np.ndarray]) -> None:
    for name, values in losses.items():
        if len(failed := chunk[(chunk >= 0) & ~np.isfinite(values).all(-1)]):
            raise C2PromptError(
                f"The {name} loss of client {failed[0]} is not finite, during {request.purpose} "
                f"in round {request.now.number}. Lower the learning rate, in a new work directory."
            )
