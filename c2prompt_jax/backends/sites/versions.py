"""Which version of its memory each site is to read.

A site writes a new version for each request that changes its memory, and the server adopts it only if the reply
arrives. The checkpoint has the adopted ones, so neither a lost reply nor a killed server leaves a site a step ahead.
"""

import secrets
from collections import deque

import numpy as np

Version = tuple[int, int]  # The key of the run that wrote it, and a random number. Both are 0 before the first write.

_ENTRY = "versions"
_ROUNDS_KEPT = 3  # Those of the two checkpoints, and that of the one being saved.


def no_versions(clients: int) -> dict[str, np.ndarray]:
    """What takes the place of the clients' memory in the server's state."""
    return {_ENTRY: np.zeros((clients, 2), np.uint32)}


def random_number() -> int:
    return 1 + secrets.randbelow(2**32 - 1)


class Versions:
    def __init__(self, run_key: int) -> None:
        self._run_key, self._current = run_key, np.zeros((0, 2), np.uint32)
        self._at_round_starts: deque[np.ndarray] = deque(maxlen=_ROUNDS_KEPT)

    @property
    def entries(self) -> dict[str, np.ndarray]:
        return {_ENTRY: self._current.copy()}

    def start_round(self, entries: dict[str, np.ndarray]) -> None:
        self._current = entries[_ENTRY].copy()
        self._at_round_starts.append(entries[_ENTRY])

    def instructions(self, client: int) -> dict[str, list]:
        """What a site is to read, what to call a new version, and which it must not delete."""
        needed = [versions[client].tolist() for versions in (self._current, *self._at_round_starts)]
        return {"read": needed[0], "write": [self._run_key, random_number()], "needed": needed}

    def adopt(self, client: int, instructions: dict[str, list]) -> None:
        self._current[client] = instructions["write"]
