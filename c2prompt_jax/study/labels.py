"""Names rows and series by the fields in which they differ."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any

from c2prompt_jax.study.keys import VARIANTS, usual_variants

_CLASSES_SHOWN = 6


def labels_of(all_fields: list[dict[str, Any]]) -> list[str]:
    """A label for each row: the method, its variant, and the fields that vary among rows of that method and rule."""

    def label(fields: dict[str, Any]) -> str:
        same_method = [
            other
            for other in all_fields
            if all(other[name] == fields[name] for name in ("method.name", "aggregator.rule"))
        ]
        variants = [name for name, usual in usual_variants(fields).items() if fields.get(name, usual) != usual]
        settings = [
            name for name in differing_fields(same_method) if name not in VARIANTS and not name.endswith("'s source")
        ]
        return str(fields["method.name"]) + described(fields, variants + settings, " ", short=True)

    return list(map(label, all_fields))


def differing_fields(all_fields: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for fields in all_fields for name in fields)
    return [name for name in names if len({json.dumps(fields[name]) for fields in all_fields if name in fields}) > 1]


def described(fields: dict[str, Any], names: Iterable[str], lead: str, short: bool) -> str:
    def shown(name: str) -> str:
        value = value_text(name, fields[name])
        value = value[-8:] if name in ("images", "weights", "earlier runs") else value
        return f"{name.rpartition('.')[2] if short else name}={value}"

    parts = [shown(name) for name in names if name in fields]
    return lead + ", ".join(parts) if parts else ""


def value_text(field: str, value: Any) -> str:
    """A long list of classes is cut short, after a checksum that tells it from other lists with the same start."""
    if field != "scenario.class_order" or isinstance(value, str):
        return str(value)
    if len(value) <= _CLASSES_SHOWN:
        return f"({','.join(value)})"
    checksum = hashlib.sha256(json.dumps(value).encode()).hexdigest()[:8]
    return f"{checksum} ({','.join(value[:_CLASSES_SHOWN])},...)"
