"""A site's program. Flower starts a new process for each message, so all that lasts is in the site's folder."""

import logging
from dataclasses import asdict

import jax
import numpy as np

from c2prompt_jax.backbone.loading import load_weights
from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.sites import replies, sums
from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.backends.vmap.planner import choose_precision
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.machine import use_compilation_cache
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.deployment.options import NodeOptions
from c2prompt_jax.deployment.site_images import SiteImages
from c2prompt_jax.deployment.site_work import SiteWork
from c2prompt_jax.deployment.terms import require_same_terms, terms_of
from c2prompt_jax.runner.engine import Engine
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.store.site_folder import SiteFolder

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

    def _receive(self) -> SiteWork:
        briefing = self._message.text["briefing"]
        engine = Engine(Experiment(self._settings, self._weights, self._images.planned(briefing)))
        return SiteWork(
            engine, self._message, SiteFolder(local_path(self._node.folder, "A site's folder"), briefing["key"])
        )
