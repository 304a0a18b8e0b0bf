"""Checks that the clients' answers depend neither on what pads a batch nor on how the work is cut up."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import personalised
from c2prompt_jax.backends.shapes import example_batch, one_client
from c2prompt_jax.backends.vmap.backend import VmapBackend
from c2prompt_jax.backends.vmap.batches import Schedule
from c2prompt_jax.backends.vmap.device_cache import DeviceCache
from c2prompt_jax.backends.vmap.inputs import Feed
from c2prompt_jax.base.arrays import Array, PyTree, take, used_inputs
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.methods import Batch
from c2prompt_jax.methods.requests import Backend, Minimise, OverImages, Reply, Request, Sum
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.testing.method.findings import first_difference, located
from c2prompt_jax.testing.method.predictions import outputs
from c2prompt_jax.testing.method.probes import changed_part, probe, resolved
from c2prompt_jax.testing.method.toy_run import ToyRun, engine_for, play, watched


def check_padding(run: ToyRun) -> None:
    for request, part in _changed_by(_repadded(run.engine), run):
        raise C2PromptError(
            f"In {request.purpose!r}, {part} depends on the images that pad a batch. {_remedy(request)}"
        )


def check_micro_batches(run: ToyRun) -> None:
    for request, part in _changed_by(_uncut(run.engine), run):
        # Noise that is drawn for a whole batch from one key is as good at any size, but it is other noise.
        if not _reads_batch_key(run.engine.federation.backbone, request):
            raise C2PromptError(
                f"In {request.purpose!r}, {part} depends on the size of a micro-batch, which the engine chooses to "
                f"suit the device. {_remedy(request)} If it needs whole batches, set runtime.micro_batch to "
                "train.batch_size in your config, and skip this check."
            )


def _changed_by(backend: Backend, run: ToyRun) -> Iterator[tuple[OverImages | Minimise, str]]:
    """The run's requests that another backend answers otherwise, each with the part that differs."""
    usual = run.engine.backend(Journal())
    for marked, _, number in run.asked:
        request = resolved(marked, run.states[number + 1].clients)
        part = changed_part(request, probe(backend, request), probe(usual, request))
        is_stored = marked.keep is not None and isinstance(request, OverImages)
        if part and (not is_stored or _changes_a_model(run, _ForOnePurpose(request.purpose, backend, usual))):
            yield request, part


@dataclass(frozen=True)
class _ForOnePurpose:
    purpose: str
    backend: Backend
    otherwise: Backend

    def answer(self, request: Request) -> Reply:
        return (self.backend if request.purpose == self.purpose else self.otherwise).answer(request)


def _changes_a_model(run: ToyRun, backend: Backend) -> bool:
    """An entry of a client's memory may hold anything in places that are marked as empty, as `Exemplars` does."""
    engine, state = run.engine, run.states[0]
    server = watched(replace(engine.server, method=run.method), state)
    while state.rounds_done < engine.rounds:
        state = play(engine, server, state, backend)

    def models(last: RunState) -> PyTree:
        number = engine.rounds - 1
        personal = run.method.personal_predictor(last.method, engine.timeline.round(number))
        clients = () if personal is None else range(engine.timeline.clients)
        own = [outputs(engine, personalised(personal, last.clients, client), number) for client in clients]
        return last.method, own

    return first_difference(models(state), models(run.states[-1])) is not None


def _weighs_padding(request: Minimise) -> bool:
    own, mask = take(request.own, int(request.who.argmax())), np.arange(8) < 5
    labels = np.arange(len(mask), dtype=np.int32) % request.now.class_counts.shape[1]
    weights = request.objective.weights(*jax.device_put((own, labels, mask)))
    return any(np.asarray(of_term)[~mask].any() for of_term in weights.values())


def _remedy(request: OverImages | Minimise) -> str:
    if isinstance(request, Minimise) and _weighs_padding(request):
        return f"{located(request.objective.weights)} gives padding a weight. Multiply by `mask`."
    if isinstance(request, Minimise):
        return (
            "Compute an image's loss from that image alone, and put what needs the whole batch in `weights` or "
            "`combine`. A tally must be a sum over the images, weighed by batch.mask."
        )
    if isinstance(request, Sum) and request.combine:
        return (
            f"Leave out the images where batch.mask is False, and see that {located(request.combine)} gives the same "
            "however the batches are grouped."
        )
    return "Treat each image by itself, and weigh any sum by batch.mask. Divide for a mean only on the server."


class _RepaddedCache(DeviceCache):
    """Pads with copies of a client's last example, where the engine takes its first."""

    def feed(self, chunk: np.ndarray, views: list[Schedule], mask: np.ndarray, *others: Any, **named: Any) -> Feed:
        views = jax.tree.map(np.array, views)
        for lane in np.ndindex(chunk.shape):
            if mask[lane].any():
                for column in jax.tree.leaves(views):
                    column[lane][~mask[lane]] = column[lane][mask[lane]][-1]
        return super().feed(chunk, views, mask, *others, **named)


def _repadded(engine: Engine) -> Backend:
    experiment = engine.experiment
    held = experiment.trained_plan, experiment.data, experiment.settings
    cache = _RepaddedCache(engine.frozen, engine.execution, *held, engine.features)
    return VmapBackend(cache, engine.evaluator, engine.federation, Journal())


def _uncut(engine: Engine) -> Backend:
    """Takes one client and one whole batch at a time."""
    settings = engine.experiment.settings
    runtime = replace(settings.runtime, client_chunk=1, micro_batch=settings.train.batch_size)
    return engine_for(replace(engine.experiment, settings=replace(settings, runtime=runtime))).backend(Journal())


def _reads_batch_key(backbone: Backbone, request: OverImages | Minimise) -> bool:
    def work(key: Array, backbone: Backbone, values: PyTree, batch: Batch) -> PyTree:
        (params, own), batch = values, batch._replace(key=key)
        if not isinstance(request, Minimise):
            return request.function(backbone, own, batch)
        taught = batch._replace(targets=request.objective.teach(backbone, params, own, batch))
        return request.objective.terms(backbone, params, own, taught)

    params, views = (request.params, request.views) if isinstance(request, Minimise) else (None, 0)
    batch = example_batch(backbone.architecture, request.now.class_counts.shape[1], 1, views)
    return used_inputs(jax.make_jaxpr(work)(batch.key, backbone, one_client((params, request.own)), batch))[0]
