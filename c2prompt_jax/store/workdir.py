"""A work directory: one experiment's manifest, checkpoints, losses and results, used by one process at a time."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any

import jax

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import local_path, locked
from c2prompt_jax.config.fingerprints import require_same_owner
from c2prompt_jax.store import identity
from c2prompt_jax.store.checkpoints import Checkpoints
from c2prompt_jax.store.documents import read_document, write_document

LOSSES_FORMAT = 1


class InUseError(C2PromptError):
    """Another process has the work directory."""


class Workdir:
    """In a run on several hosts, all of them read it, and the first one locks and writes it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "A work directory")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.reference_checkpoints = Checkpoints(self.path / "references")
        self.releases = Checkpoints(self.path / "releases", keep=1)  # A private round's noisy sum, at real sites.
        self.kept, self.records = (
            Checkpoints(self.path / "kept", keep=None),
            Checkpoints(self.path / "records", keep=None),
        )
        self.results_file, self._losses_file = self.path / "results.json", self.path / "losses.jsonl"
        self._manifest_file, self.predictions_file = self.path / "experiment.json", self.path / "predictions.csv"
        self._lock: ExitStack | None = None

    def __enter__(self) -> "Workdir":
        """Locks a directory that exists. A new one is made by `claim`, so that a bad setting leaves nothing behind."""
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise C2PromptError(f"{self.path} cannot be a work directory, since {nearest} is not a writable folder.")
        if self.path.exists():
            self._acquire()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._lock:
            self._lock.close()

    def manifest(self) -> dict[str, Any] | None:
        if self._manifest_file.exists():
            try:
                return read_document(self._manifest_file)
            except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
                raise C2PromptError(
                    f"{self._manifest_file} is damaged. Restore it, or use a new work directory."
                ) from error
        for name in ("results.json", "losses.jsonl", "predictions.csv", "checkpoints", "references", "kept", "records"):
            if (self.path / name).exists() and not self._manifest_file.exists():
                raise C2PromptError(
                    f"{self.path} has {name} but no experiment.json, so it is not ours. Use a new work directory."
                )
        return None

    def require_manifest(self) -> dict[str, Any]:
        if not self.path.exists():
            raise C2PromptError(f"{self.path} does not exist, so it is not a work directory.")
        if (manifest := self.manifest()) is None:
            raise C2PromptError(f"{self.path} is not a work directory: it has no experiment.json.{self._hint()}")
        return manifest

    def reconcile(self, settings: Settings) -> Settings:
        """The settings to run with here, or an error that names how they differ from the stored ones."""
        if stored := self.manifest():
            require_same_owner(stored)
            settings = identity.with_stored_defaults(settings, stored)
            self._refuse([*identity.config_differences(settings, stored).values()])
        return settings

    def claim(self, settings: Settings, manifest: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        self._acquire()
        if stored := self.manifest():
            differences = identity.config_differences(settings, stored).values()
            self._refuse([*differences, *identity.content_differences(manifest, stored)])
            manifest = {**manifest, "defaults": manifest["defaults"] | stored["defaults"]}
        if json.loads(json.dumps(manifest)) != stored:
            _write(self._manifest_file, manifest)

    def results(self) -> dict[str, Any] | None:
        """None if they are absent or damaged, since the last checkpoint gives them again."""
        try:
            return read_document(self.results_file)
        except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            return None

    def write_results(self, document: dict[str, Any]) -> None:
        _write(self.results_file, document)

    def log_losses(self, entries: list[dict[str, Any]], after: int) -> int:
        """Appends to the log's first `after` bytes, dropping what a killed round left. Returns the new length."""
        lines = [{"format": LOSSES_FORMAT, **entry} for entry in entries]
        content = "".join(json.dumps(line) + "\n" for line in lines).encode()
        if jax.process_index() != 0:
            return after + len(content)
        with self._losses_file.open("ab+") as file:
            file.seek(max(0, after - 1))
            if after and file.read(1) != b"\n":  # The log was cut, so it goes on after its last whole line.
                file.seek(0)
                after = file.read(after).rfind(b"\n") + 1
            file.truncate(after)
            file.write(content)
        return after + len(content)

    def _hint(self) -> str:
        inside = sorted(file.parent.name for file in self.path.glob("*/experiment.json"))
        return f" Give one of the runs in it: {some(inside)}." if inside else ""

    def _acquire(self) -> None:
        if self._lock is None and jax.process_index() == 0:
            try:
                lock = ExitStack()
                lock.enter_context(locked(self.path / ".lock", wait=False))
                self._lock = lock
            except BlockingIOError:
                raise InUseError(
                    f"Another process is running in {self.path}. Wait for it, or use another work directory."
                ) from None

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise C2PromptError(
                "\n  ".join([f"{self.path} belongs to another experiment:", *differences])
                + "\nUse a new work directory, or the earlier settings to resume this one."
            )


def _write(file: Path, document: dict[str, Any]) -> None:
    if jax.process_index() == 0:
        write_document(file, document)
