"""What a stored run hands on to a run that resumes it, forks it or continues it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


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

    @classmethod
    def of(cls, manifest: Mapping[str, Any]) -> "Pins":
        weights, stable_slots = manifest["weights"], manifest.get("stable_slots", False)
        return cls(weights["revision"], weights["fingerprint"], manifest["data"]["fingerprint"], stable_slots)
