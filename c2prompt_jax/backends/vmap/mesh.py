"""The client axis, and where it lies.

Devices form a mesh of *rows*. A client stays in one row for the whole run, and a row's devices share its batches.
A *chunk* is an array of clients [row, lane], padded with -1, that one call works on.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from c2prompt_jax.base.arrays import Array, PyTree


@dataclass(frozen=True)
class Devices:
    mesh: Mesh

    @classmethod
    def of(cls, devices: list[jax.Device], rows: int = 1) -> "Devices":
        return cls(Mesh(np.array(devices).reshape(rows, -1), ("clients", "batch")))

    @property
    def rows(self) -> int:
        return int(self.mesh.shape["clients"])

    def sharding(self, *axes: str | tuple[str, ...] | None) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def chunk_sharding(self, batch_axis: int | None = None) -> NamedSharding:
        return self.sharding("clients", *([] if batch_axis is None else [*[None] * (batch_axis - 1), "batch"]))

    def batch_sharding(self) -> NamedSharding:
        """Of a batch that belongs to no client."""
        return self.sharding(("clients", "batch"))

    def of_this_host(self) -> "Devices":
        return self if self.sharding().is_fully_addressable else Devices.of(self.mesh.local_devices)

    def local_copy(self, tree: PyTree) -> PyTree:
        """Values that every device of every host has, as values of these devices alone. Nothing is moved."""
        return jax.tree.map(
            lambda leaf: jax.make_array_from_single_device_arrays(
                leaf.shape, self.sharding(), [shard.data for shard in leaf.addressable_shards]
            ),
            tree,
        )

    def put(self, tree: PyTree, sharding: NamedSharding | None = None) -> PyTree:
        """Places values that every process has in full. By default each device gets a copy."""
        sharding = sharding or self.sharding()
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda leaf: jax.make_array_from_callback(leaf.shape, sharding, leaf.__getitem__),
            jax.tree.map(_on_host, tree),
        )

    def load(
        self,
        rows: np.ndarray,
        shape: tuple[int, ...],
        read: Callable[[np.ndarray], np.ndarray],
        sharding: NamedSharding,
    ) -> Array:
        """Places `read(rows)`, [*rows.shape, *shape]. Each process reads only what its own devices hold."""
        return jax.make_array_from_callback(
            (*rows.shape, *shape), sharding, lambda index: read(rows[(index or ())[: rows.ndim]])
        )

    def fetch(self, tree: PyTree) -> PyTree:
        """Whole values on the host of every process."""
        if self.sharding().is_fully_addressable:
            return jax.device_get(tree)
        return multihost_utils.process_allgather(tree, tiled=True)


def held_here(rows: np.ndarray, sharding: NamedSharding) -> np.ndarray:
    """`rows` with -1 in the places that only other hosts' devices hold."""
    own = np.full_like(rows, -1)
    for index in sharding.addressable_devices_indices_map(rows.shape).values():
        own[index] = rows[index]
    return own


def _on_host(leaf: Array) -> np.ndarray:
    return np.asarray(leaf, jax.dtypes.canonicalize_dtype(np.asarray(leaf).dtype))


def chunks_of(sizes: dict[int, int], rows: int, lanes: int) -> list[np.ndarray]:
    """Groups clients of like size, since a chunk takes as long as its largest client."""
    by_size = sorted(sizes, key=lambda client: (-sizes[client], client))
    queues = [[client for client in by_size if client % rows == row] for row in range(rows)]
    width = -(-max(map(len, queues)) // lanes) * lanes
    padded = np.array([queue + [-1] * (width - len(queue)) for queue in queues], int)
    return [padded[:, start : start + lanes] for start in range(0, width, lanes)]


@partial(jax.jit, static_argnums=(0, 1))
def over_clients(
    work: Callable[..., PyTree], devices: Devices, frozen: PyTree, tables: PyTree, shared: PyTree, own: PyTree
) -> PyTree:
    """Maps one client's `work` over a chunk. `tables` are [row, ...], and `own` and the result are [row, lane, ...]."""
    over_lanes = jax.vmap(work, in_axes=(None, None, None, 0))
    result = jax.vmap(over_lanes, in_axes=(None, 0, None, 0))(frozen, tables, shared, own)
    return jax.lax.with_sharding_constraint(result, devices.chunk_sharding())
