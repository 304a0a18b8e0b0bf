"""What a message holds, and what carries messages between the server and the sites."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

Kind = Literal["declare", "work", "test"]


class Payload(NamedTuple):
    text: dict[str, Any]  # It travels as JSON.
    arrays: list[np.ndarray]

    @property
    def array_bytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)


class Failure(NamedTuple):
    reason: str  # Completes "Site a was left out of round 3: ...".


class Total(NamedTuple):
    """The outcome of secure aggregation."""

    values: np.ndarray | None  # The sum of the vectors of all nodes but those that failed. None if all did.
    failures: dict[int, Failure]  # By node.
    bytes_up: int  # Of the masked vectors.


class Link(Protocol):
    """A node is the number under which a site's process is connected. It may be another when the site returns."""

    def nodes(self, wanted: int = 0, patience: float = 0.0) -> list[int]:
        """Those that are connected, once there are so many or so many seconds have passed."""

    def exchange(self, kind: Kind, payloads: Mapping[int, Payload]) -> Iterator[tuple[int, Payload | Failure]]:
        """Each node's reply as it arrives, and in the end a failure for each that gave none in time."""

    def add_securely(self, payloads: Mapping[int, Payload], length: int) -> Total:
        """Has each node answer with a vector of `length` values, of which the server learns only the sum."""
