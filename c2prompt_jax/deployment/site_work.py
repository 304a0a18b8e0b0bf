"""One request at a site, answered as a simulation of one client would answer it."""

from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.memory import Entries, WithMemory, initial_memory
from c2prompt_jax.backends.sites.counts import count_hits, tasks_of
from c2prompt_jax.backends.sites.declared_data import Assignment
from c2prompt_jax.backends.sites.encoding import decode
from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.backends.sites.names import Names
from c2prompt_jax.backends.sites.orders import as_sent
from c2prompt_jax.backends.sites.parts import completed
from c2prompt_jax.backends.vmap.backend import VmapBackend
from c2prompt_jax.backends.vmap.evaluation import TaskFreeAnswers
from c2prompt_jax.base.arrays import PyTree, grown, named_leaves, take
from c2prompt_jax.base.names import RULE_ENTRY
from c2prompt_jax.federation.rule_memory import starts_afresh
from c2prompt_jax.inference.scores import Predictions
from c2prompt_jax.methods.requests import Evaluate, Reply, Request, Send
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.scenarios.rounds import Round
from c2prompt_jax.store.site_folder import SiteFolder, StoredMemory


class SiteWork:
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
