"""The running tasks' images on the devices, with whatever the frozen backbone makes of them that is worth keeping."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.backends.vmap import steps
from c2prompt_jax.backends.vmap.features import FrozenFeatures
from c2prompt_jax.backends.vmap.mesh import chunks_of, held_here, over_clients
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.backends.vmap.steps import Client, Feed, Frozen, Tables
from c2prompt_jax.base.arrays import Array, PyTree, take, where_rows
from c2prompt_jax.base.settings import TrainSettings
from c2prompt_jax.methods.interface import Objective
from c2prompt_jax.runner.preparation import TrainingImages
from c2prompt_jax.scenarios.plan import Plan

_WITH_TOKENS = steps.table_name("hidden", True)


class ClientImages(NamedTuple):
    """One client's images."""

    holding: int
    rows: np.ndarray  # In the catalogue.
    places: np.ndarray  # In the tables.
    labels: np.ndarray  # In the task's head.
    shapes: np.ndarray  # Full heights and widths.
    arriving: int  # How many of the first images are new to the client.


class DeviceCache:
    def __init__(
        self,
        frozen: Frozen,
        execution: Execution,
        plan: Plan,
        images: TrainingImages,
        train: TrainSettings,
        features: FrozenFeatures,
    ) -> None:
        self.frozen, self.execution, self.train = frozen, execution, train
        self.stock: dict[int, ClientImages] = {}
        self.tables: Tables = {}
        self._plan, self._images, self._devices, self._features = plan, images, execution.devices, features
        self._free = np.ones((execution.devices.rows, execution.capacity), bool)
        self._token_digests: dict[int, bytes] = {}
        self._with_pixels: set[int] = set()

    def clear(self) -> None:
        self.stock, self.tables, self._token_digests, self._with_pixels = {}, {}, {}, set()
        self._free[:] = True

    def restock(self, holding_ids: np.ndarray, who: np.ndarray, clients: Client, pixels: bool = True) -> None:
        """Gives the clients `who` their current holdings' images, and frees those of holdings that are over.

        Without `pixels`, only their queries are loaded.
        """
        for client in [client for client, stock in self.stock.items() if stock.holding != holding_ids[client]]:
            self._free[client % len(self._free), self.stock.pop(client).places] = True
            self._token_digests.pop(client, None)
            self._with_pixels.discard(client)
        present = np.flatnonzero(who).tolist()
        arriving = [client for client in present if client not in self.stock]
        try:
            for client in arriving:
                self.stock[client] = self._allot(client, int(holding_ids[client]))
            if arriving and "query" in self.execution.kept:
                self._keep_queries(arriving)
            if pixels:
                self._unpack([each for each in present if each not in self._with_pixels], Client(clients.class_mask))
                self._with_pixels.update(present)
        except BaseException:  # A notebook may go on after an interrupt, and must not find half-filled tables.
            self.clear()
            raise
        if clients.label_tokens is not None and _WITH_TOKENS in self.execution.kept:
            self._keep_views_with_tokens(present, Client(clients.class_mask, label_tokens=clients.label_tokens))

    def tables_for(self, clients: Client, pixels: bool = True) -> Tables:
        """Leaves out what these clients cannot use, so that a table's first appearance recompiles nothing."""
        if not pixels:
            return {"query": self.tables["query"]}
        return {
            name: table
            for name, table in self.tables.items()
            if name != _WITH_TOKENS or clients.label_tokens is not None
        }

    def feed(
        self,
        chunk: np.ndarray,
        positions: np.ndarray,
        flips: np.ndarray,
        boxes: np.ndarray | None = None,
        pixels: bool = True,
    ) -> Feed:
        """The examples at `positions` [row, lane, ..., B] among each client's images, on the devices."""
        look_up = partial(self._look_up, chunk, positions)
        if self.train.augment == "crop":
            boxes = (boxes * np.tile(np.minimum(look_up("shapes"), self._images.shape), 2)).astype(np.float32)
        feed = {
            "rows": look_up("places").clip(0),
            "labels": look_up("labels").clip(0),
            "mask": positions >= 0,
            "flips": None if self.train.augment == "none" else flips,
            "boxes": boxes if self.train.augment == "crop" else None,
        }
        sharding = self._devices.chunk_sharding(batch_axis=positions.ndim - 1)
        images = self._load(look_up("rows"), sharding) if pixels and "images" not in self.tables else None
        return Feed(**self._devices.put(feed, sharding), images=images)

    def targets(self, objective: Objective, who: list[int], clients: Client) -> Tables:
        """What the teacher says of every view of the clients' images."""
        tables: Tables = {}
        for flipped, feed, results in self._every_view(
            steps.targets, self.tables_for(clients), objective, who, clients
        ):
            if not results:
                break
            self._record(tables, results, feed, flipped)
        return tables

    def _keep(self, work: Callable[..., Tables], who: list[int], clients: Client) -> None:
        images = {name: table for name, table in self.tables.items() if name == "images"}
        for flipped, feed, results in self._every_view(work, images, None, who, clients):
            self._record(
                self.tables, {name: results[name] for name in self.execution.kept if name in results}, feed, flipped
            )

    def _every_view(
        self, work: Callable[..., Tables], tables: Tables, shared: PyTree, who: list[int], clients: Client
    ) -> Iterator[tuple[int, Feed, Tables]]:
        for chunk, pages in self._pages(who):
            own = self._devices.put(take(clients, chunk), self._devices.chunk_sharding())
            for positions, flipped in product(pages, range(self.execution.views)):
                feed = self.feed(chunk, positions, np.full(positions.shape, bool(flipped)))
                yield flipped, feed, over_clients(work, self._devices, self.frozen, tables, shared, (own, feed))

    def _record(self, tables: Tables, results: Tables, feed: Feed, flipped: int) -> None:
        for name, values in results.items():
            if name not in tables:
                tables[name] = self._blank((self.execution.views, *values.shape[3:]), values.dtype)
            tables[name] = jax.block_until_ready(_write(tables[name], feed.rows, feed.mask, values, flipped))

    def _look_up(self, chunk: np.ndarray, positions: np.ndarray, column: str) -> np.ndarray:
        """A column of each client's stock at its positions, with -1 for padding."""
        found = np.full((*positions.shape, 2) if column == "shapes" else positions.shape, -1, np.int32)
        for lane, client in np.ndenumerate(chunk):
            if client >= 0:
                real = positions[lane] >= 0
                found[lane][real] = getattr(self.stock[client], column)[positions[lane][real]]
        return found

    def _allot(self, client: int, holding: int) -> ClientImages:
        task, _, rows, *_ = self._plan.holdings[holding]
        free = self._free[client % len(self._free)]
        places = np.flatnonzero(free)[: len(rows)]
        free[places] = False
        labels = self._plan.tasks[task].head_rows(self._images.labels[rows], client)
        return ClientImages(
            holding, rows, places, labels, self._images.store.shapes(rows), len(rows) - self._plan.tasks[task].carried
        )

    def _keep_queries(self, arriving: list[int]) -> None:
        rows, sharding = np.full(self._free.shape, -1), self._devices.chunk_sharding()
        for client in arriving:
            rows[client % len(rows), self.stock[client].places] = self.stock[client].rows
        queries = self._features.get(held_here(rows, sharding), self.execution.views)
        arrived, queries = self._devices.put((rows >= 0, queries), sharding)
        self.tables["query"] = _select(arrived, queries, self.tables.get("query", queries))

    def _unpack(self, arriving: list[int], clients: Client) -> None:
        if "images" in self.execution.kept:
            if "images" not in self.tables:
                self.tables["images"] = self._blank((*self._images.shape, 3), np.uint8)
            sharding = self._devices.chunk_sharding()
            for chunk, pages in self._pages(arriving):
                for positions in pages:
                    where = self._devices.put((self._look_up(chunk, positions, "places"), positions >= 0), sharding)
                    images = self._load(self._look_up(chunk, positions, "rows"), sharding)
                    self.tables["images"] = _write(self.tables["images"], *where, images, None)
        if "hidden" in self.execution.kept:
            self._keep(steps.plain_views, arriving, clients)

    def _keep_views_with_tokens(self, who: list[int], clients: Client) -> None:
        digests = {client: hashlib.sha256(take(clients.label_tokens, client).tobytes()).digest() for client in who}
        stale = [client for client in who if self._token_digests.pop(client, None) != digests[client]]
        self._keep(steps.views_with_tokens, stale, clients)
        self._token_digests |= digests

    def _pages(self, who: list[int]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Chunks of one client to a row, so that what is kept for a client does not depend on who arrived with it."""
        sizes, page = {client: len(self.stock[client].rows) for client in who}, self.execution.micro_batch
        for chunk in chunks_of(sizes, self._devices.rows, lanes=1):
            counts = np.array([[sizes.get(client, 0)] for client in chunk[:, 0]])[..., None]
            positions = [np.arange(start, start + page) for start in range(0, counts.max(), page)]
            yield chunk, [np.where(at < counts, at, -1) for at in positions]

    def _load(self, rows: np.ndarray, sharding: jax.sharding.NamedSharding) -> Array:
        store, _, form, shape = self._images
        return self._devices.load(rows, (*shape, 3), partial(store.load, form=form, shape=shape), sharding)

    def _blank(self, shape: tuple[int, ...], dtype: PyTree) -> Array:
        return _zeros((*self._free.shape, *shape), np.dtype(dtype), self._devices.chunk_sharding())


_select = jax.jit(where_rows)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: jax.sharding.NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), sharding)


@partial(jax.jit, donate_argnums=0)
def _write(table: Array, places: Array, mask: Array, values: Array, flipped: int | None) -> Array:
    def write_row(table: Array, places: Array, mask: Array, values: Array) -> Array:
        places = jnp.where(mask, places, len(table))
        return table.at[places if flipped is None else (places, flipped)].set(values, mode="drop")

    return jax.vmap(write_row)(table, places, mask, values)
