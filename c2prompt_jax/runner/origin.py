"""A run that starts from another's state: a fork at a kept round, or a continuation with further tasks."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from c2prompt_jax import config, methods
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.memory import initial_memory
from c2prompt_jax.backends.sites.versions import no_versions
from c2prompt_jax.base.arrays import grown
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.config.fingerprints import describe_method, require_same_owner
from c2prompt_jax.equations.drift import Drift
from c2prompt_jax.federation.modes import mode_of, require_federated
from c2prompt_jax.federation.state import RunState
from c2prompt_jax.runner.experiment import Experiment
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store import identity
from c2prompt_jax.store.checkpoints import Checkpoints
from c2prompt_jax.store.lineage import Lineage, Pins, stored_weights
from c2prompt_jax.store.results import History
from c2prompt_jax.store.workdir import Workdir

_FREE_IN_A_FORK = {"aggregator", "origin"}
_FIXED_IN_A_CONTINUATION = {
    *("method", "backbone", "data.resize", "data.centre_share", "data.interpolation"),
    *("train.augment", "scenario.rounds_per_phase", "evaluation.novelty", "privacy.unit", "privacy.delta"),
}


@dataclass(frozen=True)
class Origin:
    folder: Workdir
    manifest: dict[str, Any]
    rounds_done: int
    is_fork: bool

    @classmethod
    def of(cls, settings: Settings, needs_state: bool = True) -> "Origin | None":
        """Refuses settings that do not go with the origin's. Without `needs_state`, the origin may be gone."""
        if settings.origin.workdir is None:
            if settings.origin.round:
                raise C2PromptError("origin.round needs origin.workdir, the run to fork from.")
            return None
        folder = Workdir(settings.origin.workdir)
        if not needs_state and folder.manifest() is None:
            return None
        manifest, is_fork = folder.require_manifest(), settings.origin.round is not None
        rounds = Timeline.from_dict(manifest["timeline"]).rounds
        origin = cls(folder, manifest, settings.origin.round or rounds, is_fork)
        earlier_mode = manifest["config"].get("federation", {}).get("mode", "federated")
        require_federated([settings.federation.mode, earlier_mode], "A fork or a continuation, and its origin,")
        require_same_owner(manifest)
        _require_one_budget(settings, manifest, is_fork)
        changes = identity.config_differences(settings, manifest)
        if not is_fork and settings.backbone.name != manifest["config"]["backbone"]["name"] and _can_move(settings):
            changes = {field: sentence for field, sentence in changes.items() if not field.startswith("backbone.")}
        differences = [sentence for field, sentence in changes.items() if not _may_change(field, is_fork)]
        if differences:
            rule = "A fork may change only the rule" if is_fork else "A continuation keeps the method and the backbone"
            raise C2PromptError("\n  ".join([f"{rule}, but these differ from {folder.path}:", *differences]))
        if describe_method(settings.method.name) != manifest.get("method"):
            raise C2PromptError(f"The source of the method {settings.method.name} has changed since {folder.path} ran.")
        if is_fork and origin.rounds_done >= rounds:
            raise C2PromptError(f"origin.round is {origin.rounds_done}, but that run's rounds are 0 to {rounds - 1}.")
        if needs_state:
            origin._checkpoints()
        return origin

    @property
    def pins(self) -> Pins:
        """A continuation brings data of its own, and draws its slots as any new run does."""
        return Pins.of(self.manifest) if self.is_fork else Pins.of(self.manifest)._replace(data=None, stable_slots=True)

    @property
    def lineage(self) -> Lineage:
        earlier = Lineage.of(self.manifest)
        fields, defaults = identity.defining_fields(self.manifest["config"]), self.manifest["defaults"]
        origin = {
            "round": self.rounds_done,
            # Only those that were set, so that this outlasts a release that adds others.
            "fields": {name: value for name, value in fields.items() if value != defaults.get(name)},
            "aggregator": self.manifest["aggregator"],
            "data": self.manifest["data"]["fingerprint"],
            "origin": earlier.origin,
        }
        if self.is_fork:
            return replace(earlier, origin=origin)
        return Lineage([*earlier.configs, self.manifest["config"]], self.manifest["data"]["fingerprint"], origin)

    def inherit(
        self,
        experiment: Experiment,
        fresh: RunState,
        rule: Mapping[str, str] | None,
        drift_from: Callable[[Backbone], Drift],
    ) -> tuple[RunState, History]:
        """The origin's state and history, grown to the new shapes. A rule's memory passes only to a fork under it."""
        if self.is_fork and experiment.data.fingerprint != self.manifest["data"]["fingerprint"]:
            raise C2PromptError(f"The images are not those that {self.folder.path} was trained on.")
        settings, moves = config.resolve_stored(self.manifest["config"]), self._changes_backbone(experiment)
        weights = stored_weights(self.manifest, self.folder.path) if moves else experiment.weights
        earlier = mode_of(settings, Timeline.from_dict(self.manifest["timeline"]), weights)
        same_rule = self.is_fork and rule == self.manifest["aggregator"]
        memory = no_versions(earlier.timeline.clients) if "sites" in self.manifest else initial_memory(earlier.method)
        templates = (fresh.rule, fresh.clients) if same_rule else (None, memory)
        stored = self._checkpoints().read(self.rounds_done, earlier.method.init(), *templates)
        if moves:
            old = jax.tree.map(grown, stored.state, earlier.build_method(experiment.data.timeline).init())
            state, clients = experiment.mode.method.on_new_backbone(old, drift_from(weights.backbone)), fresh.clients
        else:
            state = jax.tree.map(grown, stored.state, fresh.method)
            kept = jax.tree.map(grown, stored.clients, {name: fresh.clients[name] for name in stored.clients})
            clients = fresh.clients | kept
        rule_state, history = stored.memory if same_rule else fresh.rule, History(**stored.record | {"log_bytes": 0})
        return RunState(self.rounds_done, jax.tree.map(jnp.asarray, state), rule_state, clients), history

    def _changes_backbone(self, experiment: Experiment) -> bool:
        now, then = experiment.settings.backbone, config.resolve_stored(self.manifest["config"]).backbone
        same_weights = all(
            experiment.weights.description().get(key) == self.manifest["weights"].get(key)
            for key in ("fingerprint", "by_client")
        )
        if same_weights and replace(now, name=then.name) == then:
            return False
        if self.is_fork or now.name == then.name or not _can_move(experiment.settings):
            raise C2PromptError(
                f"The backbone's weights are not those that {self.folder.path} was trained with. Only a continuation "
                "of ncm, c2prompt_plus or ridge without random features can move to another backbone.name."
            )
        return True

    def _checkpoints(self) -> Checkpoints:
        stores = self.folder.kept, self.folder.checkpoints
        for store in stores:
            if self.rounds_done in store.rounds():
                return store
        if not self.is_fork:
            raise C2PromptError(f"{self.folder.path} has not finished. Finish it, or fork it with origin.round.")
        available = some(sorted({number for store in stores for number in store.rounds()}), 20) or "none"
        raise C2PromptError(
            f"{self.folder.path} has no state from the start of round {self.rounds_done}. It has: {available}. "
            f"Run it in a new directory with runtime.keep_rounds={self.rounds_done}."
        )


def inheritance(settings: Settings, origin: Origin | None, stored: Mapping[str, Any] | None) -> tuple[Pins, Lineage]:
    """What a run takes over from its own manifest, if it was started before, and from its origin."""
    pins = Pins.of(stored) if stored else origin.pins if origin else Pins()
    earlier = stored or (origin and origin.manifest)
    if earlier and earlier["config"]["backbone"]["name"] != settings.backbone.name:
        pins = pins._replace(revision=None)
    return pins, origin.lineage if origin else Lineage.of(stored if stored and settings.origin.workdir else {})


def _require_one_budget(settings: Settings, manifest: dict[str, Any], is_fork: bool) -> None:
    earlier = config.resolve_stored(manifest["config"])
    if is_fork and earlier.privacy.is_on:
        raise C2PromptError("A private run cannot be forked, since that would release its later rounds a second time.")
    if earlier.privacy.is_on != settings.privacy.is_on:
        raise C2PromptError(
            "A run and the one that it starts from share one guarantee, so privacy.epsilon must be set in both or in "
            "neither."
        )
    if settings.privacy.is_on and settings.backbone.name != earlier.backbone.name:
        raise C2PromptError("A change of backbone sends sums that privacy.epsilon does not account for. Keep the old.")


def _can_move(settings: Settings) -> bool:
    return methods.find(settings.method.name).can_change_backbone(settings.method)


def _may_change(field: str, is_fork: bool) -> bool:
    names = {field, field.partition(".")[0]}  # Its own, and its section's.
    return bool(names & _FREE_IN_A_FORK) if is_fork else not names & _FIXED_IN_A_CONTINUATION
