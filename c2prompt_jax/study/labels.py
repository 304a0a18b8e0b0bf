"""Names rows and series by the fields in which they differ."""

import json
from collections.abc import Iterable
from typing import Any

from c2prompt_jax.study.keys import VARIANTS, usual_variants


def labels_of(all_fields: list[dict[str, Any]]) -> list[str]:
    """The method, and whatever sets some fields apart from the others of that method and rule."""

    def label(fields: dict[str, Any]) -> str:
        kin = [
            other
            for other in all_fields
            if all(other[name] == fields[name] for name in ("method.name", "aggregator.rule"))
        ]
        variants = [name for name, usual in usual_variants(fields).items() if fields.get(name, usual) != usual]
        settings = [name for name in differing_fields(kin) if name not in VARIANTS and not name.endswith("'s source")]
        return str(fields["method.name"]) + described(fields, variants + settings, " ", short=True)

    return list(map(label, all_fields))


def differing_fields(all_fields: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for fields in all_fields for name in fields)
    return [name for name in names if len({json.dumps(fields[name]) for fields in all_fields if name in fields}) > 1]


def described(fields: dict[str, Any], names: Iterable[str], lead: str, short: bool) -> str:
    def shown(name: str) -> str:
        value = str(fields[name])
        value = value[-8:] if name in ("images", "weights", "earlier runs") else value
        return f"{name.rpartition('.')[2] if short else name}={value}"

    parts = [shown(name) for name in names if name in fields]
    return lead + ", ".join(parts) if parts else ""
