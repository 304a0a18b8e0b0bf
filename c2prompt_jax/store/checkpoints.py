"""Orbax checkpoints by round. Each holds the server's state, a JSON record, the rule's and the clients' memory.

The arrays' names are their paths in the pytrees, and every part has a checksum.
Ctrl-C waits for a save or a read, since Orbax would either lose it or leave its threads running.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.base.arrays import PyTree, named_leaves
from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.interrupts import deferring_interrupt
from c2prompt_jax.base.messages import library_logs_from, note, some
from c2prompt_jax.base.names import RULE_ENTRY
from c2prompt_jax.store.migrations import split_off_client_memory

FORMAT = 3
_CHECKSUMS = {"state": "checksum", "memory": "memory_checksum", "clients": "clients_checksum"}
_NOT_DAMAGE = re.compile("Permission denied|Too many open files|Input/output error|RESOURCE_EXHAUSTED")


class _DamagedError(C2PromptError):
    def __init__(self, path: Path, kind: str) -> None:
        super().__init__(f"{path} is damaged ({kind}).")
        self.kind = kind


class Checkpoint(NamedTuple):
    rounds_done: int
    state: PyTree
    record: Any
    memory: PyTree = None  # The rule's state.
    clients: PyTree = None  # The clients' memory.


class Checkpoints:
    def __init__(self, folder: Path, keep: int | None = 2) -> None:
        self._folder, self._keep = folder.absolute(), keep

    def rounds(self) -> list[int]:
        """Of the finished saves, the latest first."""
        names = [entry.name for entry in self._folder.glob("round-*")]
        return sorted((int(name[6:]) for name in names if re.fullmatch(r"round-[0-9]{4,}", name)), reverse=True)

    @deferring_interrupt()
    def save(self, rounds_done: int, state: PyTree, record: Any, memory: PyTree = None, clients: PyTree = None) -> None:
        parts = dict(zip(_CHECKSUMS, map(_named_arrays, jax.device_get((state, [memory], clients))), strict=True))
        checksums = {_CHECKSUMS[name]: checksum(parts[name], record if name == "state" else None) for name in parts}
        notes = {"format": FORMAT, "record": record, **checksums}
        try:
            with _orbax() as (ocp, checkpointer):
                trees = {name: ocp.args.StandardSave(arrays) for name, arrays in parts.items() if arrays}
                items = ocp.args.Composite(**trees, notes=ocp.args.JsonSave(notes))
                checkpointer.save(self._path(rounds_done), items, force=True)
        except Exception as error:  # TensorStore reports a full disk as a ValueError.
            self._remove_all_but([number for number in self.rounds() if number < rounds_done])
            raise C2PromptError(f"Could not save a checkpoint in {self._folder}: {_explain(error)}") from error
        self._remove_all_but([number for number in self.rounds() if number <= rounds_done][: self._keep])

    def restore(self, template: PyTree, memory: PyTree = None, clients: PyTree = None) -> Checkpoint | None:
        """The latest sound checkpoint, in the structure and shapes of `template`. None if there are no checkpoints."""
        for number in self.rounds():
            try:
                return self.read(number, template, memory, clients)
            except _DamagedError as damage:
                note(f"The checkpoint {self._path(number).name} is damaged ({damage.kind}), so it is skipped.")
        if self.rounds() not in ([], [1]):
            raise C2PromptError(
                f"Every checkpoint in {self._folder} is damaged. Move that folder away to start the run again."
            )
        return None

    @deferring_interrupt()
    def read(self, number: int, template: PyTree, memory: PyTree = None, clients: PyTree = None) -> Checkpoint:
        try:
            return self._read(number, template, memory, clients)
        except (C2PromptError, MemoryError):
            raise
        except Exception as error:  # Damage shows as whatever the reader of the damaged file raises.
            if reason := _NOT_DAMAGE.search(str(error)):
                raise C2PromptError(f"Could not read {self._path(number)}: {reason[0]}.") from error
            raise _DamagedError(self._path(number), type(error).__name__) from error

    def _read(self, number: int, template: PyTree, memory: PyTree, clients: PyTree) -> Checkpoint:
        with _orbax() as (ocp, checkpointer):

            def restore(item: str, arguments: Any) -> Any:
                return checkpointer.restore(self._path(number), ocp.args.Composite(**{item: arguments}))[item]

            def stored(item: str) -> dict[str, np.ndarray]:
                # Read as it is stored, so that a sound checkpoint of another shape is not taken for a damaged one.
                is_stored = (self._path(number) / item).exists()
                arrays = _named_arrays(restore(item, ocp.args.StandardRestore())) if is_stored else {}
                found = checksum(arrays, notes["record"] if item == "state" else None)
                if found != notes.get(_CHECKSUMS[item], checksum({}, None)):
                    raise ValueError("The checksum does not match.")
                return arrays

            notes = restore("notes", ocp.args.JsonRestore())
            require_known_format(notes, FORMAT, self._path(number))
            likes = {"state": template, "memory": [memory], "clients": clients}
            wanted = {item: named_leaves(like) for item, like in likes.items()}
            parts = {item: stored(item) if wanted[item] else {} for item in likes}
        if notes["format"] < 3:
            parts["state"], parts["clients"] = split_off_client_memory(
                parts["state"], wanted["state"], wanted["clients"]
            )

        # A run is also opened without its rule, to predict or to fork.
        parts["clients"] = {
            name: array
            for name, array in parts["clients"].items()
            if name in wanted["clients"] or not name.startswith(RULE_ENTRY)
        }

        def tree(item: str, convert: Callable[[np.ndarray], Any]) -> PyTree:
            _require_fit(parts[item], wanted[item], self._path(number))
            leaves = [convert(parts[item][name]) for name in wanted[item]]
            return jax.tree.unflatten(jax.tree.structure(likes[item]), leaves)

        state, (rule_state,) = tree("state", jnp.asarray), tree("memory", jnp.asarray)
        return Checkpoint(number, state, notes["record"], rule_state, tree("clients", np.asarray))

    def _path(self, number: int) -> Path:
        return self._folder / f"round-{number:04}"

    def _remove_all_but(self, numbers: list[int]) -> None:
        if jax.process_index() == 0:
            for entry in set(self._folder.glob("round-*")) - set(map(self._path, numbers)):
                shutil.rmtree(entry, ignore_errors=True)


def _require_fit(stored: dict[str, np.ndarray], wanted: dict[str, Any], path: Path) -> None:
    def shape(arrays: dict[str, Any], name: str) -> str:
        return f"{np.dtype(arrays[name].dtype)}{list(arrays[name].shape)}" if name in arrays else "absent"

    if names := [name for name in {**wanted, **stored} if shape(stored, name) != shape(wanted, name)]:
        differences = (f"{name} was {shape(stored, name)} and is now {shape(wanted, name)}" for name in names)
        raise C2PromptError(
            f"{path} is sound, but does not fit the state of the method or rule as it is now: {some(differences, 3)}. "
            "Go back to the code that wrote it, or use a new work directory."
        )


def try_saving(workdir: os.PathLike[str]) -> None:
    """Saves, restores and removes a small checkpoint, so that a file system that cannot shows before any long work."""
    folder = Path(workdir, ".trial" if jax.process_count() > 1 else f".trial-{uuid.uuid4().hex[:8]}")
    created = [above for above in folder.parents if not above.exists()]
    state, trial = {"values": np.arange(6, dtype=np.float32)}, Checkpoints(folder)
    try:
        trial.save(1, state, None)
        if jax.process_count() == 1:  # A shared folder may show other hosts a new file only later.
            trial.read(1, state)
    except C2PromptError as error:
        raise C2PromptError(str(error).replace(str(folder), os.fspath(workdir), 1)) from error
    finally:
        if jax.process_index() == 0:
            shutil.rmtree(folder, ignore_errors=True)
            for above in created:
                with suppress(OSError):
                    above.rmdir()


def _explain(error: Exception) -> str:
    if "No space left" in str(error):
        return "the disk is full."
    if "acquire lock" in str(error):
        return (
            "its file system refuses the locks that TensorStore takes. "
            "Use another folder, or have a Lustre file system mounted with `-o flock`."
        )
    if isinstance(error, OSError) and error.filename2:  # Only a rename names two files.
        return (
            f"its file system refuses to rename a folder ({error.strerror}), which Orbax does. Use another folder, or "
            "for gcsfuse a bucket with a hierarchical namespace, or mount with `--rename-dir-limit=1000`."
        )
    return f"{first_line(error)}."


def require_known_format(stored: dict[str, Any], known: int, path: Path) -> None:
    if stored["format"] > known:
        raise C2PromptError(
            f"{path} has format {stored['format']}, and this release reads up to {known}. Upgrade c2prompt_jax."
        )


@contextmanager
def _orbax() -> Iterator[tuple[Any, Any]]:
    import orbax.checkpoint as ocp  # It takes seconds to import, and a run without a work directory never needs it.

    # Orbax logs its failures with tracebacks, and they are reported here in plain words.
    with library_logs_from(logging.CRITICAL), ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
        yield ocp, checkpointer


def _named_arrays(tree: PyTree) -> dict[str, np.ndarray]:
    return {name: np.asarray(leaf) for name, leaf in named_leaves(tree).items()}


def checksum(arrays: dict[str, np.ndarray], record: Any) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(np.ascontiguousarray(arrays[name]).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
