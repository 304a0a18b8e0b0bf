"""The running tasks' images on the devices, with whatever the frozen backbone makes of them that is worth keeping."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.backends.vmap import steps
from c2prompt_jax.backends.vmap.batches import FixedCrops, Schedule, draw_fixed_crops
from c2prompt_jax.backends.vmap.features import FrozenFeatures
from c2prompt_jax.backends.vmap.inputs import VARIANT_HIDDEN, Client, Feed, Tables, stored_image_shape
from c2prompt_jax.backends.vmap.mesh import chunks_of, held_here, over_clients
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.base.arrays import Array, PyTree, take, where_rows
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.inference.forward import Frozen
from c2prompt_jax.methods.requests import InputVariant
from c2prompt_jax.scenarios.plan import Plan


class ClientImages(NamedTuple):
    holding: int
    rows: np.ndarray  # In the catalogue.
    places: np.ndarray  # In the tables.
    labels: np.ndarray  # In the task's head.
    shapes: np.ndarray  # Full heights and widths.
    arriving: int  # How many of the first images are new to the client.
    crops: FixedCrops | None


class DeviceCache:
    def __init__(
        self,
        frozen: Frozen,
        execution: Execution,
        plan: Plan,
        data: PreparedData,
        settings: Settings,
        features: FrozenFeatures,
    ) -> None:
        self.frozen, self.execution, self.train, self._seed = frozen, execution, settings.train, settings.seed
        self.seed_numbers, images = data.seed_numbers(plan), data.training_images
        self.held: dict[int, ClientImages] = {}
        self.tables: Tables = {}
        self._plan, self._images, self._devices, self._features = plan, images, execution.devices, features
        self._free = np.ones((execution.devices.rows, execution.capacity), bool)
        self._variant_digests: dict[int, object] = {}
        self._with_pixels: set[int] = set()

    def clear(self) -> None:
        self.held, self.tables, self._variant_digests, self._with_pixels = {}, {}, {}, set()
        self._free[:] = True

    def assign(self, holding_ids: np.ndarray, who: list[int]) -> None:
        """Frees the places of holdings that are over, and gives the clients `who` places and queries for theirs."""
        for client in [client for client, held in self.held.items() if held.holding != holding_ids[client]]:
            self._free[client % len(self._free), self.held.pop(client).places] = True
            self._variant_digests.pop(client, None)
            self._with_pixels.discard(client)
        arriving = [client for client in who if client not in self.held]
        with self._all_or_nothing():
            for client in arriving:
                self.held[client] = self._allot(client, int(holding_ids[client]))
            if arriving and "query" in self.execution.kept and self.train.cached_queries:
                self._keep_queries(arriving)

    def load_pixels(
        self, who: list[int], clients: Client, variant: InputVariant | None, unlabelled: np.ndarray
    ) -> None:
        """Fills the tables of images, first-block inputs and fixed crops' queries, as far as they are kept."""
        bare, lacking = clients.without_request(), [client for client in who if client not in self._with_pixels]
        with self._all_or_nothing():
            if "images" in self.execution.kept:
                self._keep_images(lacking)
            if "query" in self.execution.kept and not self.train.cached_queries:
                self._keep_views(steps.views_and_queries, None, lacking, bare, unlabelled)
            elif "hidden" in self.execution.kept:
                self._keep_views(steps.hidden_views, None, lacking, bare, unlabelled)
            self._with_pixels.update(lacking)
            if variant is not None and VARIANT_HIDDEN in self.execution.kept:
                values = clients.variant_values
                digests = {client: (variant, unlabelled[client], _digest(take(values, client))) for client in who}
                stale = [client for client in who if self._variant_digests.get(client) != digests[client]]
                self._keep_views(steps.hidden_views, variant, stale, bare._replace(variant_values=values), unlabelled)
                self._variant_digests |= digests

    def tables_for(self, variant: InputVariant | None, pixels: bool = True) -> Tables:
        """Leaves out what a request cannot use, so that a table's first appearance recompiles nothing."""
        if not pixels:
            return {"query": self.tables["query"]}
        return {name: table for name, table in self.tables.items() if name != VARIANT_HIDDEN or variant is not None}

    def feed(
        self, chunk: np.ndarray, views: list[Schedule], mask: np.ndarray, unlabelled: np.ndarray, pixels: bool = True
    ) -> Feed:
        """The examples of schedules [row, lane, ..., B], on the devices. The schedules differ only in their views."""
        positions, augment = views[0].positions, self.train.augment
        look_up = partial(self._look_up, chunk, positions)
        if self.train.has_fixed_crops:
            views = [self._with_fixed_crops(chunk, view) for view in views]
        sizes = np.tile(np.minimum(look_up("shapes"), self._images.shape), 2) if augment == "crop" else None
        (boxes, flips), *others = (
            (
                None if sizes is None else (view.boxes * sizes).astype(np.float32),
                None if augment == "none" else view.flips,
            )
            for view in views
        )
        labels = look_up("labels").clip(0)
        labels[unlabelled[chunk]] = -1
        columns = {"rows": look_up("places").clip(0), "positions": positions.clip(0).astype(np.int32), "labels": labels}
        columns |= {"mask": mask, "flips": flips, "boxes": boxes, "views": tuple(others)}  # type: ignore[dict-item]
        if self.execution.views > 1:
            columns["view_ids"] = views[0].view_ids
        sharding = self._devices.chunk_sharding(batch_axis=positions.ndim - 1)
        images = self._load(look_up("rows"), sharding) if pixels and "images" not in self.tables else None
        return Feed(**self._devices.put(columns, sharding), images=images)

    def targets(self, descent: steps.Descent, who: list[int], clients: Client, unlabelled: np.ndarray) -> Tables:
        """What the teacher says of every view of the clients' images."""
        tables: Tables = {}
        inputs = self.tables_for(descent.variant)
        for view_id, feed, results in self._every_view(steps.targets, inputs, descent, who, clients, unlabelled):
            if not results:
                break
            self._record(tables, results, feed, view_id)
        return tables

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        """A notebook may go on after an interrupt, and must not find half-filled tables."""
        try:
            yield
        except BaseException:
            self.clear()
            raise

    def _allot(self, client: int, holding: int) -> ClientImages:
        task, _, rows, *_ = self._plan.holdings[holding]
        free = self._free[client % len(self._free)]
        places = np.flatnonzero(free)[: len(rows)]
        free[places] = False
        labels = self._plan.tasks[task].head_rows(self._images.labels[rows], client)
        shapes, arriving = self._images.store.shapes(rows), len(rows) - self._plan.tasks[task].carried
        position = self.seed_numbers.holdings[holding]
        crops = draw_fixed_crops(self._seed, position, shapes, self.train) if self.train.has_fixed_crops else None
        return ClientImages(holding, rows, places, labels, shapes, arriving, crops)

    def _with_fixed_crops(self, chunk: np.ndarray, schedule: Schedule) -> Schedule:
        flips, boxes = schedule.flips.copy(), schedule.boxes.copy()
        for lane, client in np.ndenumerate(chunk):
            if client >= 0:
                drawn = schedule.positions[lane], schedule.view_ids[lane]
                flips[lane], boxes[lane] = take(self.held[client].crops, drawn)
        return schedule._replace(flips=flips, boxes=boxes)

    def _keep_queries(self, arriving: list[int]) -> None:
        rows, sharding = np.full(self._free.shape, -1), self._devices.chunk_sharding()
        for client in arriving:
            rows[client % len(rows), self.held[client].places] = self.held[client].rows
        queries = self._features.get(held_here(rows, sharding), self.train.cached_queries)
        arrived, queries = self._devices.put((rows >= 0, queries), sharding)
        self.tables["query"] = _select(arrived, queries, self.tables.get("query", queries))

    def _keep_images(self, who: list[int]) -> None:
        if "images" not in self.tables:
            self.tables["images"] = self._blank(stored_image_shape(self._images.shape), np.uint8)
        sharding = self._devices.chunk_sharding()
        for chunk, pages in self._pages(who):
            for positions in pages:
                where = self._devices.put((self._look_up(chunk, positions, "places"), positions >= 0), sharding)
                images = self._load(self._look_up(chunk, positions, "rows"), sharding)
                self.tables["images"] = _write(self.tables["images"], *where, images, None)

    def _keep_views(
        self,
        work: Callable[..., Tables],
        variant: InputVariant | None,
        who: list[int],
        clients: Client,
        unlabelled: np.ndarray,
    ) -> None:
        images = {name: table for name, table in self.tables.items() if name == "images"}
        for view_id, feed, results in self._every_view(work, images, variant, who, clients, unlabelled):
            wanted = {name: values for name, values in results.items() if name in self.execution.kept}
            self._record(self.tables, wanted, feed, view_id)

    def _every_view(
        self,
        work: Callable[..., Tables],
        tables: Tables,
        shared: PyTree,
        who: list[int],
        clients: Client,
        unlabelled: np.ndarray,
    ) -> Iterator[tuple[int, Feed, Tables]]:
        for chunk, pages in self._pages(who):
            own = self._devices.put(take(clients, chunk), self._devices.chunk_sharding())
            for positions, view_id in product(pages, range(self.execution.views)):
                feed = self.feed(chunk, [Schedule.plain(positions, view_id)], positions >= 0, unlabelled)
                yield view_id, feed, over_clients(work, self._devices, self.frozen, tables, shared, (own, feed))

    def _record(self, tables: Tables, results: Tables, feed: Feed, view_id: int) -> None:
        for name, values in results.items():
            if name not in tables:
                tables[name] = self._blank((self.execution.views, *values.shape[3:]), values.dtype)
            tables[name] = jax.block_until_ready(_write(tables[name], feed.rows, feed.mask, values, view_id))

    def _look_up(self, chunk: np.ndarray, positions: np.ndarray, column: str) -> np.ndarray:
        """A column of each client's `ClientImages` at its positions, with -1 for a position of -1."""
        found = np.full((*positions.shape, 2) if column == "shapes" else positions.shape, -1, np.int32)
        for lane, client in np.ndenumerate(chunk):
            if client >= 0:
                real = positions[lane] >= 0
                found[lane][real] = getattr(self.held[client], column)[positions[lane][real]]
        return found

    def _pages(self, who: list[int]) -> Iterator[tuple[np.ndarray, list[np.ndarray]]]:
        """Chunks of one client to a row, so that what is kept for a client does not depend on who arrived with it."""
        sizes, page = {client: len(self.held[client].rows) for client in who}, self.execution.micro_batch
        for chunk in chunks_of(sizes, self._devices.rows, lanes=1):
            counts = np.array([[sizes.get(client, 0)] for client in chunk[:, 0]])[..., None]
            positions = [np.arange(start, start + page) for start in range(0, counts.max(), page)]
            yield chunk, [np.where(at < counts, at, -1) for at in positions]

    def _load(self, rows: np.ndarray, sharding: jax.sharding.NamedSharding) -> Array:
        store, _, form, shape = self._images
        stored = stored_image_shape(shape)
        return self._devices.load(
            rows, stored, lambda rows: store.load(rows, form, shape).reshape(*rows.shape, *stored), sharding
        )

    def _blank(self, shape: tuple[int, ...], dtype: PyTree) -> Array:
        return _zeros((*self._free.shape, *shape), np.dtype(dtype), self._devices.chunk_sharding())


def _digest(tree: PyTree) -> bytes:
    return hashlib.sha256(b"".join(leaf.tobytes() for leaf in jax.tree.leaves(tree))).digest()


_select = jax.jit(where_rows)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: jax.sharding.NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), sharding)


@partial(jax.jit, donate_argnums=0)
def _write(table: Array, places: Array, mask: Array, values: Array, view_id: int | None) -> Array:
    def write_row(table: Array, places: Array, mask: Array, values: Array) -> Array:
        places = jnp.where(mask, places, len(table))
        return table.at[places if view_id is None else (places, view_id)].set(values, mode="drop")

    return jax.vmap(write_row)(table, places, mask, values)
