"""Gathers what a run needs. The steps go from cheap to costly, so that a mistake shows before the long work."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from typing import Any

import jax
from ml_collections import ConfigDict

from c2prompt_jax import scenarios
from c2prompt_jax.aggregation.interface import Aggregator, as_rule
from c2prompt_jax.backbone.loading import Weights, load_weights
from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.backends.shapes import one_client
from c2prompt_jax.backends.vmap.planner import Workload
from c2prompt_jax.base.arrays import size_in_bytes
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import keep_only_notes, note, notes_so_far, say, withholding
from c2prompt_jax.base.reuse import reused
from c2prompt_jax.base.settings import PrivacySettings, Settings
from c2prompt_jax.config import base_config, flatten, resolve, resolve_stored
from c2prompt_jax.config.optimizer_choice import require_optimizer
from c2prompt_jax.config.rule_choice import RuleChoice
from c2prompt_jax.data.own.arrays import Arrays
from c2prompt_jax.data.sources import is_own
from c2prompt_jax.federation.modes import Federated, mode_of, require_federated
from c2prompt_jax.federation.privacy import refusals
from c2prompt_jax.federation.privacy.accounting import Releases, plan_releases
from c2prompt_jax.federation.server import Server
from c2prompt_jax.methods.registry import class_to_run
from c2prompt_jax.methods.requests import Minimise
from c2prompt_jax.runner.preparation import check_data_settings, prepare_data
from c2prompt_jax.scenarios.plan import Plan
from c2prompt_jax.scenarios.timeline import TaskOutline, Timeline
from c2prompt_jax.store.lineage import Lineage, Pins

Data = Arrays | Sequence[Arrays | None] | None

IN_MEMORY = "arrays"
_TEST_BATCH_AT_A_SITE = 16  # That has no test image of any task.
_ON_UPLOADS = ("aggregator.rule", "runtime.record_uploads")
_PER_ROUND = ("sample_share", "dropout", "scaled_clients", "broken_clients")


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    weights: Weights
    data: PreparedData
    lineage: Lineage = field(default_factory=Lineage)
    stable_slots: bool = True
    releases: tuple[Releases, ...] = ()  # Of a private run, after those of the runs that it continues.

    @cached_property
    def mode(self) -> Federated:
        return mode_of(self.settings, self.data.timeline, self.weights, self.stable_slots)

    @cached_property
    def trained_plan(self) -> Plan:
        return self.mode.trained_plan(self.data.plan)

    @cached_property
    def client_bytes(self) -> tuple[int, int]:
        """Of what one client trains in a round, and of its other values."""
        timeline, requests = self.mode.members[0].timeline, []
        # A method that cannot be run on zeros is planned for as a small one. Its mistakes show when it runs.
        with suppress(Exception):
            requests = Server(self.mode.build_method(timeline), timeline).round_shapes().requests
        trainings = [one_client((each.params, each.own)) for each in requests if isinstance(each, Minimise)]
        return max(((size_in_bytes(params), size_in_bytes(own)) for params, own in trainings), default=(0, 0))

    def workload(self, plan: Plan) -> Workload:
        return Workload(
            plan,
            self.settings.train,
            self.weights.backbone.architecture,
            self.data.training_images.shape,
            self.mode.method.first_block,
            self.mode.method.label_token_count,
            max(len(task.test) for task in self.data.plan.tasks) or _TEST_BATCH_AT_A_SITE,
            *self.client_bytes,
        )


def settings_for(config: ConfigDict | Mapping[str, Any], aggregator: Aggregator | None, data: Data) -> Settings:
    """A config's settings, in which a given `aggregator` and `data` take the place of its rule and its dataset."""
    settings = resolve(config)
    if aggregator is not None:
        as_rule(aggregator)
        settings = replace(settings, aggregator=RuleChoice(aggregator, is_argument=True))
    if (given := _listed(data)) and given[-1] is not None:
        settings = replace(settings, data=replace(settings.data, name=IN_MEMORY, path=None))
    require_optimizer(settings.train)
    if settings.evaluation.references or settings.runtime.record_uploads:
        require_federated([settings.federation.mode], "evaluation.references and runtime.record_uploads")
    if settings.evaluation.references and not settings.evaluation.test:
        raise C2PromptError("evaluation.references are measured on test images, so they need evaluation.test=true.")
    method = class_to_run(settings.method.name, settings.privacy.is_on)
    method.refuse_conflicts(settings.method)
    refusals.check_settings(settings, method)
    if method.has_client_models:
        _refuse_what_needs_one_model(settings)
    elif settings.backbone.by_client:
        raise C2PromptError(
            f"{settings.method.name} has one model for all clients, so they cannot have different backbones. "
            "Unset backbone.by_client, or use fedmd or fedproto_heterogeneous."
        )
    if not method.trains:
        _refuse_what_needs_training(settings)
    if settings.backbone.by_client and settings.train.mixstyle:
        raise C2PromptError("train.mixstyle exchanges the styles of one backbone's tokens. Unset backbone.by_client.")
    if settings.federation.backdoor_clients and settings.train.augment == "crop":
        raise C2PromptError(
            "Random crops would cut the patch of federation.backdoor_clients out of most training images, which "
            "flatters every rule. Set train.augment to flip or none."
        )
    return settings


def stages_of(settings: Settings, lineage: Lineage) -> list[Settings]:
    """Those of the runs that a run continues, and then its own."""
    as_now: Any = {"runtime": settings.runtime, "backbone": settings.backbone}
    stages = [*(replace(resolve_stored(earlier), **as_now) for earlier in lineage.configs), settings]
    if len({scenarios.find(stage.scenario.name).TASK_KNOWN for stage in stages}) > 1:
        raise C2PromptError("A run that gives the task at test time and one that does not cannot continue each other.")
    return stages


def prepare_experiment(
    settings: Settings, data: Data = None, pins: Pins | None = None, lineage: Lineage | None = None
) -> Experiment:
    pins, lineage = pins or Pins(), lineage or Lineage()
    stages = stages_of(settings, lineage)
    arrays = [None] * (len(stages) - len(_listed(data))) + _listed(data)
    if len(arrays) > len(stages) or any(
        stage.data.name == IN_MEMORY and not given for stage, given in zip(stages, arrays, strict=True)
    ):
        raise C2PromptError(
            "A run on images in memory needs them again, as `data`. For one that continues others, give a list with "
            f"an entry for each of the {len(stages)} runs, the earliest first: its Arrays, or None."
        )
    for stage, given in zip(stages, arrays, strict=True):
        check_data_settings(stage, given)
    weights = checked_weights(settings, pins)
    if settings.privacy.is_on:
        say("Reading the data. A private run does not show what it finds there; `c2prompt data` does.")
    with withholding() if settings.privacy.is_on else nullcontext():
        prepared = _prepare_as_stored(stages, arrays, lineage.fingerprint, pins.data)
    return experiment_on(prepared, settings, weights, pins, lineage)


def checked_weights(settings: Settings, pins: Pins) -> Weights:
    """Also refuses settings that do not suit them."""
    if max([*(settings.backbone.pixel_mean or ()), *(settings.backbone.pixel_std or ()), 0]) > 2:
        note(
            "backbone.pixel_mean and backbone.pixel_std apply to pixels in [0, 1], but look meant for 0-255. "
            "Divide them by 255."
        )
    weights = reused(
        settings.backbone,
        lambda: load_weights(settings.backbone, pins.revision, pins.weights),
        suits=lambda loaded: loaded.fingerprint == pins.weights if pins.weights else not loaded.has_old_positions,
    )
    if settings.train.patch_dropout and not weights.backbone.architecture.class_token:
        raise C2PromptError(
            f"train.patch_dropout needs a class token, which {settings.backbone.name} lacks. Set it to 0."
        )
    jax.eval_shape(mode_of(settings, _SMALLEST_TIMELINE, weights).build_method(_SMALLEST_TIMELINE).init)
    return weights


def experiment_on(
    prepared: PreparedData, settings: Settings, weights: Weights, pins: Pins, lineage: Lineage
) -> Experiment:
    """Refuses settings that do not suit the plan, and plans what a private run releases."""
    if not settings.privacy.is_on and settings.privacy != PrivacySettings():
        note("privacy.epsilon is not set, so this run is not private, and the other privacy fields do nothing.")
    if (latest := max(settings.runtime.keep_rounds, default=0)) > prepared.plan.rounds:
        raise C2PromptError(f"runtime.keep_rounds includes {latest}, but the run has {prepared.plan.rounds} rounds.")
    if not settings.evaluation.test and not all(len(task.validation) for task in prepared.plan.tasks):
        raise C2PromptError(
            "evaluation.test=false needs validation images in every task, those of any earlier run too. "
            "Set data.validation_share, for example to 0.2."
        )
    releases = pins.releases
    if settings.privacy.is_on and len(releases) <= len(lineage.configs):
        statistics = class_to_run(settings.method.name, True).private_statistics
        first_round = lineage.origin["round"] if lineage.origin else 0
        releases += (plan_releases(settings.privacy, statistics, prepared.timeline, releases, first_round),)
    return Experiment(settings, weights, prepared, lineage, pins.stable_slots, releases)


def _prepare_as_stored(
    stages: list[Settings], arrays: list[Arrays | None], earlier: str | None, whole: str | None
) -> PreparedData:
    """The data of a run and of those that it continues. Stored runs pin it by the fingerprints `earlier` and `whole`.

    Where today's readers do not give those, the first release's are tried, on the earliest runs first.
    """

    def prepare(old_stages: int) -> PreparedData:
        parts = enumerate(zip(stages, arrays, strict=True))
        *before, own = (prepare_data(stage, given, index < old_stages) for index, (stage, given) in parts)
        if not before:
            return own
        if (joined := reduce(PreparedData.followed_by, before)).fingerprint != earlier:
            raise C2PromptError(
                "The images of the run that this one continues have changed. Its tasks are still tested."
            )
        return joined.followed_by(own)

    outcomes: list[PreparedData | C2PromptError] = []
    pinned = range(1, len(stages) + bool(whole))
    for old_stages in [0, *(count for count in pinned if is_own(stages[count - 1].data, arrays[count - 1]))]:
        notes = notes_so_far()
        try:
            outcome: PreparedData | C2PromptError = prepare(old_stages)
        except C2PromptError as error:
            outcome = error
        if isinstance(outcome, C2PromptError) or whole not in (None, outcome.fingerprint):
            outcomes.append(outcome)
            keep_only_notes(notes)
            continue
        if old_stages:
            note("This release reads the data otherwise, but the stored run keeps its old reading.")
        return outcome
    if isinstance(outcomes[0], C2PromptError):
        raise outcomes[0]
    return outcomes[0]  # The caller refuses it, with all that differs.


def _refuse_what_needs_training(settings: Settings) -> None:
    if changed := changed_fields(settings, *_ON_UPLOADS, *(f"federation.{name}" for name in _PER_ROUND)):
        raise C2PromptError(f"{settings.method.name} trains nothing, so {changed[0]} has nothing to act on. Unset it.")


def _refuse_what_needs_one_model(settings: Settings) -> None:
    faults = "federation.scaled_clients", "federation.broken_clients"
    if changed := changed_fields(settings, *_ON_UPLOADS, *faults, "federation.mode", "evaluation.references"):
        raise C2PromptError(
            f"Under {settings.method.name} no model leaves its client, so {changed[0]} does not apply. Unset it. "
            "To train each client alone, use fedmd with method.distillation_epochs=0, or fedproto_heterogeneous with "
            "method.prototype_weight=0 and method.predicts_by=head."
        )


def changed_fields(settings: Settings, *fields: str) -> list[str]:
    given, plain = (
        flatten(settings.to_dict()) | {"aggregator.rule": settings.aggregator.source},
        flatten(base_config().to_dict()),
    )
    return [name for name in fields if given[name] != plain[name]]


def _listed(data: Data) -> list[Arrays | None]:
    listed = [] if data is None else list(data) if isinstance(data, list | tuple) else [data]
    for entry in listed:
        if not isinstance(entry, Arrays | None):
            raise C2PromptError(f"data must be c2prompt_jax.Arrays(images, labels), but is a {type(data).__name__}.")
    return listed  # type: ignore[return-value]


# Lets a method check its settings against the backbone before any data is fetched.
_SMALLEST_TIMELINE = Timeline(
    ["a", "b"], [TaskOutline(None, [0, 1], ["a", "b"], 0, 0, [0], [[1, 1]], 1, 0)], 1, 1, 1, 2
)
