"""A site's program. Flower starts a new process for each message, so all that lasts is in the site's folder."""

import logging
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import Entries, WithMemory, initial_memory
from c2prompt_jax.backends.sites import replies, sums
from c2prompt_jax.backends.sites.counts import count_hits, tasks_of
from c2prompt_jax.backends.sites.declared_data import Assignment
from c2prompt_jax.backends.sites.encoding import decode
from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.backends.sites.orders import as_sent
from c2prompt_jax.backends.sites.parts import completed
from c2prompt_jax.backends.vmap.backend import VmapBackend
from c2prompt_jax.backends.vmap.evaluation import TaskFreeAnswers
from c2prompt_jax.backends.vmap.planner import choose_precision
from c2prompt_jax.base.arrays import PyTree, grown, named_leaves, take
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import use_compilation_cache
from c2prompt_jax.base.names import RULE_ENTRY
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.deployment.options import NodeOptions
from c2prompt_jax.deployment.site_images import SiteImages
from c2prompt_jax.deployment.terms import require_same_terms, terms_of
from c2prompt_jax.federation.rule_memory import starts_afresh
from c2prompt_jax.inference.scores import Predictions
from c2prompt_jax.methods.requests import Evaluate, Reply, Request, Send
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.scenarios.rounds import Round
from c2prompt_jax.store.site_folder import SiteFolder, StoredMemory

_logger = logging.getLogger("c2prompt_jax")


class Site:
    """Answers one message. What it raises completes the server's "Site a was left out of round 3: ..."."""

    def __init__(self, settings: Settings, node: NodeOptions, is_secure: bool, message: Payload) -> None:
        self._settings, self._node, self._is_secure, self._message = settings, node, is_secure, message
        terms = message.text["terms"]
        use_compilation_cache(settings.runtime)
        self._weights = load_weights(settings.backbone, terms["revision"])
        require_same_terms(terms_of(settings, self._weights, is_secure), terms)
        try:
            self._images = SiteImages(node.name, node.data, settings)
        except C2PromptError as error:
            _logger.error("%s", error)  # It may name files, which are not the server's business.
            raise C2PromptError("its images cannot be read. The site's own log says why") from error
        if settings.privacy.is_on and self._images.has_drawn_split:
            raise C2PromptError(
                "the test counts of a drawn split would show its training counts, so in a private run its data must "
                "come split, as train/ and test/. Validation images must come so too, and not by data.validation_share"
            )

    def declare(self) -> Payload:
        local_path(self._node.folder, "A site's folder").mkdir(parents=True, exist_ok=True)
        device = jax.local_devices()[0]
        hardware = (
            f"{jax.local_device_count()} x {device.device_kind}, {choose_precision(self._settings.runtime, device)}"
        )
        return Payload({"collections": list(map(asdict, self._images.collections)), "hardware": hardware}, [])

    def work(self) -> Payload:
        work, journal = self._receive(), Journal()
        values = work.answer(journal)
        if self._is_secure and sums.has_terms(work.request, values):
            raise C2PromptError("the server asked for its own values, though secure aggregation is on")
        by_step = journal.losses[0] if journal.losses and self._message.text["sends_losses"] else {}
        losses = {name: steps for name, steps in by_step.items() if isinstance(steps, list) and name != "loss"}
        return Payload({"losses": losses}, replies.pack(values, work.classes))

    def add(self) -> np.ndarray:
        """Its terms of a secure sum."""
        work, share = self._receive(), sums.Share(*self._message.text["share"])
        return sums.as_vector(sums.terms_of(work.request, work.answer(Journal()), share))

    def test(self) -> Payload:
        return Payload({}, self._receive().count_hits())

    def _receive(self) -> "_Work":
        briefing = self._message.text["briefing"]
        engine = Engine(Experiment(self._settings, self._weights, self._images.planned(briefing)))
        return _Work(
            engine, self._message, SiteFolder(local_path(self._node.folder, "A site's folder"), briefing["key"])
        )


class _Work:
    """One request, as a simulation of one client answers it."""

    def __init__(self, engine: Engine, message: Payload, folder: SiteFolder) -> None:
        self._engine, self._text, self._folder = engine, message.text, folder
        self._data: Any = engine.experiment.data
        names = Names(engine.server.method, engine.server.rule, engine.timeline)
        part = decode(message, names)
        now = self._own_round(engine.timeline.round(part.now))
        request = replace(part, now=now, who=now.active | isinstance(part, Send))  # A delivery needs no images.
        self.request: Request = (
            request if isinstance(request, Evaluate) else completed(request, names, partial(folder.filed, now.phase))
        )
        self.classes = engine.federation.task_classes[now.task_ids[0]]

    def answer(self, journal: Journal) -> PyTree:
        engine, request = self._engine, self.request
        clients = VmapBackend(engine.device_cache, engine.evaluator, replace(engine.federation, clients=1), journal)
        memory = WithMemory(clients, self._memory())
        values = as_sent(request, memory.answer(request).values, self._text)
        if request.keep:
            versions, written = self._text["memory"], StoredMemory(named_leaves(memory.entries), request.now.number)
            self._folder.write_memory(versions["write"], written, versions["needed"])
        return values

    def count_hits(self) -> list[np.ndarray]:
        tasks = tasks_of(Assignment(*each) for each in self._text["briefing"]["assignments"])
        request = replace(self.request, who=np.array(["memory" in self._text]))
        guesses = WithMemory(_Tester(self._engine, tasks), self._memory()).answer(request).values
        return list(count_hits(guesses, self._data.catalogue.labels, tasks, self._engine.timeline))

    def _own_round(self, now: Round) -> Round:
        client = self._text["briefing"]["client"]
        own: Any = [client] if client < len(now.active) else [0]
        rows = {name: getattr(now, name)[own] for name in ("joining", "leaving", "task_ids", "class_counts")}
        holding = self._data.holding_of_task.get(int(rows["task_ids"][0]), -1)
        return now._replace(
            **rows, active=np.array([holding >= 0]), holding_ids=np.array([holding]), unlabelled_images=0
        )

    def _memory(self) -> Entries:
        """With an axis of one client. An entry that a continuation has made larger keeps its old corner."""
        server = self._engine.server
        blank = take(server.init().clients if server.rule.memories else initial_memory(server.method), slice(1))
        stored, written = self._folder.read_memory(self._text["memory"]["read"] if "memory" in self._text else (0, 0))
        rounds_since = range(written + 1, self.request.now.number + 1)
        for name, memory in server.rule.memories.items():  # The site may have been away when the server reset it.
            if any(starts_afresh(memory, number, number % self._engine.rounds_per_phase) for number in rounds_since):
                stored |= named_leaves({RULE_ENTRY + name: blank[RULE_ENTRY + name]})
        leaves = [grown(stored[name], leaf) if name in stored else leaf for name, leaf in named_leaves(blank).items()]
        entries: Entries = jax.tree.unflatten(jax.tree.structure(blank), leaves)
        return entries


class _Tester:
    """A backend that gives the classes that models answer for the site's images, in the place of scores."""

    def __init__(self, engine: Engine, tasks: list[int]) -> None:
        self._evaluator, self._plan, self._tasks = engine.evaluator, engine.experiment.data.plan, tasks
        self._tests = engine.experiment.settings.evaluation.test

    def answer(self, request: Request) -> Reply:
        assert isinstance(request, Evaluate)
        evaluator, plan, guesses = self._evaluator, self._plan, []
        models = list(map(evaluator.placed, request.models))
        for split in evaluator.splits:
            answered = TaskFreeAnswers()
            for task in (each for each in self._tasks if plan.tasks[each].first_phase <= request.now.phase):
                guesses += evaluator.task_guesses(models, split, task, request.task_free, answered)
            guesses += evaluator.personal_guesses(request, split)
        if self._tests and len(plan.held_out) and models:
            (given,) = evaluator.guess([(models[0], None)], plan.held_out)
            guesses.append(Predictions("held_out", None, None, plan.held_out, given, None))
        return Reply(guesses, request.who)
