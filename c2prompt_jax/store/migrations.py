"""Brings the arrays of an earlier checkpoint format to the names that today's has."""

from collections.abc import Collection

import numpy as np

Arrays = dict[str, np.ndarray]

_UNUSED_TALLY = "trained-tally"  # Records held the tallies of powder, which nothing read, and of fed_l2p.


def split_off_client_memory(stored: Arrays, state: Collection[str], memory: Collection[str]) -> tuple[Arrays, Arrays]:
    """Formats 1 and 2 kept the clients' memory in the server's state. Gives the arrays of each, by today's names.

    An entry had the name that it has now, perhaps after a path. Where a checkpoint holds a list of federations, both
    the old and the new name start with a position in it.
    """
    surplus: dict[str, str] = {}
    for name in stored.keys() - set(state):
        parts = name.split("-")
        surplus |= {parts[-1]: name, f"{parts[0]}-{parts[-1]}": name}
    moved = {entry: surplus[entry] for entry in memory if entry in surplus}
    dropped = {*moved.values(), *({_UNUSED_TALLY} - set(state))}
    kept = {name: array for name, array in stored.items() if name not in dropped}
    return kept, {entry: stored[name] for entry, name in moved.items()}
