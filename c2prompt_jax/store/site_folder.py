"""A real site's own folder: versions of its memory, and the values that it is sent once in a phase.

RUN_KEY/memory/VERSION.safetensors
RUN_KEY/phase-N/DIGEST.safetensors
"""

import json
import re
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from c2prompt_jax.backends.sites.link import Payload
from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.storage import atomically
from c2prompt_jax.store.checkpoints import checksum, require_known_format

FORMAT = 1

Version = Sequence[int]  # The key of the run that wrote it, and its number.


class StoredMemory(NamedTuple):
    arrays: dict[str, np.ndarray]  # By name. There are none before the first write.
    round: int  # In which it was written.


class SiteFolder:
    def __init__(self, path: Path, run_key: int) -> None:
        self._path, self._run = path, path / f"{run_key:08x}"

    def read_memory(self, version: Version) -> StoredMemory:
        if not any(version):
            return StoredMemory({}, 0)
        return StoredMemory(*_read(self._memory_file(version), "its memory is missing or damaged. Restore its folder"))

    def write_memory(self, version: Version, memory: StoredMemory, needed: Iterable[Version]) -> None:
        """Also deletes this run's versions that are not `needed`."""
        _write(self._memory_file(version), *memory)
        for file in set((self._run / "memory").glob("*.safetensors")) - set(map(self._memory_file, [version, *needed])):
            file.unlink()

    def filed(self, phase: int, digest: str, value: Payload | None) -> Payload:
        """Stores a value for the rest of a phase or, given None, finds it."""
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise C2PromptError("the server gave a value a name that is no digest")
        file = self._run / f"phase-{phase:d}" / f"{digest}.safetensors"
        if value is None:
            arrays, text = _read(file, "it has lost a value of this phase, which will be sent again")
            return Payload(text, [arrays[str(index)] for index in range(len(arrays))])
        for folder in set(self._run.glob("phase-*")) - {file.parent}:
            shutil.rmtree(folder)
        _write(file, {str(index): array for index, array in enumerate(value.arrays)}, value.text)
        return value

    def _memory_file(self, version: Version) -> Path:
        return self._path / f"{version[0]:08x}" / "memory" / f"{version[1]:08x}.safetensors"


def _write(file: Path, arrays: dict[str, np.ndarray], text: Any) -> None:
    notes = {"format": FORMAT, "text": text, "checksum": checksum(arrays, text)}
    file.parents[1].mkdir(mode=0o700, parents=True, exist_ok=True)  # Exemplars are images.
    with atomically(file) as partial:
        save_file(
            {name: np.array(each, order="C") for name, each in arrays.items()}, partial, {"notes": json.dumps(notes)}
        )


def _read(file: Path, problem: str) -> tuple[dict[str, np.ndarray], Any]:
    try:
        with safe_open(file, "numpy") as stored:
            notes, names = json.loads(stored.metadata()["notes"]), stored.keys()
            arrays = {name: stored.get_tensor(name) for name in names}
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise C2PromptError(problem) from error
    require_known_format(notes, FORMAT, Path(file.name))
    if checksum(arrays, notes["text"]) != notes["checksum"]:
        raise C2PromptError(problem)
    return arrays, notes["text"]
