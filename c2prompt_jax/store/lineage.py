"""What a stored run hands on to a run that resumes it, forks it or continues it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from c2prompt_jax.backbone.loading import Weights, load_weights
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.config import resolve_stored
from c2prompt_jax.federation.privacy.accounting import Releases


@dataclass(frozen=True)
class Lineage:
    """The runs that came before this one."""

    configs: list[dict[str, Any]] = field(default_factory=list)  # Of those that it continues, the earliest first.
    fingerprint: str | None = None  # Of their data.
    origin: dict[str, Any] | None = None  # The round, fields, rule and data of the run that it starts from.

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Lineage":
        return cls(**manifest.get("lineage", {}))


class Pins(NamedTuple):
    """What a stored run was trained with."""

    revision: str | None = None  # On the Hub.
    weights: str | None = None  # A fingerprint.
    data: str | None = None  # A fingerprint.
    stable_slots: bool = True
    releases: tuple[Releases, ...] = ()  # Of a private run, after those of the runs that it continues.

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Pins":
        weights, stable_slots = manifest["weights"], manifest.get("stable_slots", False)
        releases = tuple(Releases(**each) for each in manifest.get("releases", ()))
        return cls(weights["revision"], weights["fingerprint"], manifest["data"]["fingerprint"], stable_slots, releases)


def stored_weights(manifest: Mapping[str, Any], run: Path, moved_to: str | os.PathLike[str] | None = None) -> Weights:
    """The weights that a run or an export was trained with."""
    settings, trained_with = resolve_stored(manifest["config"]).backbone, manifest["weights"]
    name = os.fspath(moved_to or trained_with["folder"] or settings.name)
    if not (moved_to or trained_with["revision"] or name.startswith("random:") or Path(name).exists()):
        raise C2PromptError(f"The backbone was the folder {name}. Say where it is now, as `backbone` or --backbone.")
    by_client = settings.by_client and tuple(name if each == settings.name else each for each in settings.by_client)
    revision = None if moved_to else trained_with["revision"]
    weights = load_weights(replace(settings, name=name, by_client=by_client), revision, trained_with["fingerprint"])
    if weights.fingerprint != trained_with["fingerprint"]:
        raise C2PromptError(
            f"The weights of {name} are not those that {run} was trained with. Give those as `backbone`."
        )
    if weights.description().get("by_client") != trained_with.get("by_client"):
        raise C2PromptError(f"The weights of backbone.by_client are not those that {run} was trained with.")
    return weights
