"""The JSON files of a work directory, their formats, and `cell.json`, which a sweep writes before a run starts."""

import json
from pathlib import Path
from typing import Any

from c2prompt_jax.base.storage import atomically
from c2prompt_jax.store import identity, required_keys, results
from c2prompt_jax.store.checkpoints import require_known_format

CELL_FILE = "cell.json"
FORMATS = {"results.json": results.FORMAT, "experiment.json": identity.FORMAT, CELL_FILE: 1}
_REQUIRED = {"results.json": required_keys.RESULTS, "experiment.json": required_keys.MANIFEST}


class MissingKeyError(KeyError):
    """A document lacks a key that every format has had."""


def read_document(file: Path) -> dict[str, Any]:
    document: dict[str, Any] = json.loads(file.read_bytes())
    require_known_format(document, FORMATS[file.name], file)
    if missing := required_keys.first_missing(document, _REQUIRED.get(file.name)):
        raise MissingKeyError(missing)
    return document


def write_document(file: Path, document: dict[str, Any]) -> None:
    with atomically(file) as partial:
        partial.write_text(json.dumps(document, indent=1, allow_nan=False) + "\n")


def write_cell(workdir: Path, config: dict[str, Any], error: str | None) -> None:
    write_document(workdir / CELL_FILE, {"format": FORMATS[CELL_FILE], "config": config, "error": error})
