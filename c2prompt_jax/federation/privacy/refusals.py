"""What a private run cannot have. All of it is found before any client works."""

from collections.abc import Callable
from dataclasses import replace

import jax
import numpy as np

from c2prompt_jax.backends.journal import Journal
from c2prompt_jax.backends.shapes import ShapesBackend
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import FederationSettings, PrivacySettings, Settings
from c2prompt_jax.federation.privacy.accounting import require_accountant
from c2prompt_jax.federation.server import Server
from c2prompt_jax.methods import Method
from c2prompt_jax.methods.requests import Backend
from c2prompt_jax.methods.server_work import skipping_server_work
from c2prompt_jax.scenarios.plan import Plan, join


def check_settings(settings: Settings, method: type[Method]) -> None:
    privacy, federation, name = settings.privacy, settings.federation, settings.method.name
    if not privacy.is_on:
        return
    require_accountant()
    is_by_image = privacy.unit == "image"
    conflicts = {
        "federation.mode": federation.mode != "federated",
        "federation.dropout": federation.dropout,
        "federation.scaled_clients": federation.scaled_clients,
        "federation.broken_clients": federation.broken_clients,
        "federation.backdoor_clients under privacy.unit=image": federation.backdoor_clients and is_by_image,
        "privacy.clip_norm under privacy.unit=image": privacy.clip_norm != PrivacySettings.clip_norm and is_by_image,
        "evaluation.references": settings.evaluation.references,
        "evaluation.novelty=mahalanobis": settings.evaluation.novelty == "mahalanobis",
        "runtime.distributed": settings.runtime.distributed or jax.process_count() > 1,
    }
    if conflict := next((field for field, is_set in conflicts.items() if is_set), None):
        raise C2PromptError(f"privacy.epsilon cannot be combined with {conflict}. Unset one of them.")
    if method.uses_unlabelled(settings.method):
        raise C2PromptError(f"With these settings {name} uses clients without labels, which a private run cannot have.")
    if not method.private_statistics and (is_by_image or not method.trains):
        remedy = "Set privacy.unit=client, or use" if method.trains else "Use"
        raise C2PromptError(
            f"Each image is protected only by the class statistics of a private run, and {name} does not ask for "
            f"those. {remedy} ncm, ridge or c2prompt_plus."
        )
    if method.private_statistics and privacy.sample_rate < 1:
        raise C2PromptError(
            f"privacy.sample_rate samples the clients that train, and under {name} none does. Unset it."
        )


def check_images(plan: Plan, settings: Settings) -> None:
    if plan.unlabelled:
        raise C2PromptError("A private run cannot have clients without labels. Take their images out of the data.")
    if settings.privacy.unit != "image":
        return
    rows = join([holding.rows for holding in plan.holdings])
    clients = join([np.full(len(holding.rows), holding.client) for holding in plan.holdings])
    if len(np.unique(rows * plan.clients + clients)) > len(np.unique(rows)):
        raise C2PromptError(
            "privacy.unit=image protects an image that one client has, and this plan gives some to several clients. "
            "Set scenario.slicing=disjoint."
        )


def check_requests(server: Server, guard: Callable[[Backend], Backend], first_round: int) -> None:
    """Plays three rounds on shapes, which reach every hook of a method. Any other request is refused when made."""
    method, last = server.method, first_round + server.timeline.rounds_per_phase - 1
    if method.private_statistics:
        return
    if method.initial_client_memory() or server.rule.memories:
        raise C2PromptError(
            "This method or rule has clients remember something between rounds, which privacy.epsilon does not "
            "account for. Use one that only averages, such as fed_lora."
        )
    if server.rule.compares_uploads:
        raise C2PromptError(
            "This method's rule, or the chosen one, reads single uploads, and a private server sees only their noisy "
            "mean. Use a method that only averages, such as fed_lora, with fedavg, fedprox or a server optimiser."
        )
    server, backend = replace(server, participation=FederationSettings()), guard(ShapesBackend(method.federation))
    with skipping_server_work():
        state = server.init()
        for number in sorted({first_round, last, min(last + 1, server.timeline.rounds - 1)}):
            state = server.play(state._replace(rounds_done=number), backend, Journal())[0]
