"""Finds runs on disk, finished or not, and reads what they stored."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.names import METHODS
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.base.text import readable
from c2prompt_jax.config import experiment_fields, resolve_stored
from c2prompt_jax.methods.registry import is_users
from c2prompt_jax.methods.requests import TRAINING
from c2prompt_jax.scenarios.timeline import Timeline
from c2prompt_jax.store.documents import CELL_FILE, FORMATS, MissingKeyError, read_document
from c2prompt_jax.store.workdir import Workdir

_DAMAGED_FILE_ERRORS = (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Run:
    folder: Path
    name: str  # The run's folder, relative to the folder that holds all the runs.
    fields: dict[str, Any]  # The config by dotted name, without `runtime`. Empty if the config cannot be read.
    results: dict[str, Any]  # Empty until the run finishes. With evaluation.test=false, the validation scores.
    status: str

    @property
    def seed(self) -> int:
        return int(self.fields["seed"])

    def metric(self, name: str, convention: str = "defined", section: str | None = None) -> float | None:
        scores = self.results if section is None else self.results.get(section)
        return scores["metrics"][convention][name] if scores else None

    def training_losses(self) -> Iterator[dict[str, Any]]:
        file = self.folder / "losses.jsonl"
        for line in file.read_bytes().splitlines() if file.exists() else ():
            try:
                entry = json.loads(line)
                if entry["purpose"] == TRAINING:
                    yield entry
            except _DAMAGED_FILE_ERRORS:
                continue


def find_runs(paths: Iterable[str | os.PathLike[str]]) -> list[Run]:
    folders: dict[Path, None] = {}
    for given in paths:
        path = local_path(given, "A run").resolve()
        if not path.exists():
            raise C2PromptError(f"{given} does not exist.")
        found = list(_run_folders(path.parent if path.name in FORMATS else path))
        if not found:
            raise C2PromptError(f"{given} holds no run: no folder in it has a results.json or an experiment.json.")
        folders |= dict.fromkeys(found)
    root = os.path.commonpath([folder.parent for folder in folders])
    return [Run(folder, str(folder.relative_to(root)), *_read(folder)) for folder in folders]


def _run_folders(root: Path) -> Iterator[Path]:
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        is_run, is_new = not FORMATS.keys().isdisjoint(names), (real := Path(folder).resolve()) not in seen
        skipped = ("checkpoints", "references", "kept", "records", "releases", "wandb") if is_run else ("__MACOSX",)
        subfolders[:] = sorted(name for name in subfolders if is_new and name[0] != "." and name not in skipped)
        seen.add(real)
        if is_run and is_new:
            yield real


def _read(folder: Path) -> tuple[dict[str, Any], dict[str, Any], str]:
    stored: dict[str, Any] = {}
    fields, problem = dict[str, Any](), None
    for name in (name for name in FORMATS if (folder / name).exists()):
        try:
            document = _with_readable_text(read_document(folder / name))
            fields = fields or _fields_with_defaults(document)
            stored[name] = document
        except MissingKeyError as error:
            problem = problem or f"{name} is damaged: it lacks {error.args[0]}"
        except C2PromptError as error:
            problem = problem or str(error)
        except _DAMAGED_FILE_ERRORS:
            problem = problem or f"{name} is damaged"
    if found := stored.get("results.json"):
        return fields, found if fields["evaluation.test"] else found | found["validation"], "finished"
    status = "not started"
    if manifest := stored.get("experiment.json"):
        done = max(Workdir(folder).checkpoints.rounds(), default=0)
        status = f"unfinished: {done} of {Timeline.from_dict(manifest['timeline']).rounds} rounds"
    if reason := stored.get(CELL_FILE, {}).get("error"):
        status = f"failed: {reason.splitlines()[0]}"
    return fields, {}, problem or status


def _with_readable_text(value: Any) -> Any:
    """A path, or a class name that an earlier release stored, may hold bytes that are not UTF-8."""
    if isinstance(value, dict):
        return {name: _with_readable_text(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_readable_text(item) for item in value]
    return readable(value) if isinstance(value, str) else value


def _fields_with_defaults(document: dict[str, Any]) -> dict[str, Any]:
    """A stored config's fields, with defaults for those added since. A user's method need not be imported."""
    config, users_code = document["config"], document.get("provenance", document).get("method")
    ours = config["method"]["name"] in METHODS and not users_code and not is_users(config["method"]["name"])
    complete = resolve_stored(config if ours else config | {"method": {"name": "linear"}}).to_dict()
    return experiment_fields(
        complete | {name: config[name] for name in ("aggregator", *["method"] * (not ours)) if name in config}
    )
