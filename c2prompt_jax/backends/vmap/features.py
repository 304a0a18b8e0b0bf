"""Each image's feature without prompts, its *query*, computed once and kept in the cache.

A query is filed under the image's pixels, in a folder for the weights, the preprocessing and the precision.
"""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from c2prompt_jax.backbone.loading import Weights
from c2prompt_jax.backbone.vit import Backbone
from c2prompt_jax.backends.prepared_data import PreparedData
from c2prompt_jax.backends.vmap.planner import Execution
from c2prompt_jax.base.arrays import Array
from c2prompt_jax.base.messages import note, progress
from c2prompt_jax.base.packs import Packs
from c2prompt_jax.base.settings import Settings
from c2prompt_jax.base.storage import atomically, cache_folder
from c2prompt_jax.data.views import view

FOLDER, TITLE_FILE = "features-v1", "title.txt"


class FrozenFeatures:
    """Every batch has the same shape, so a query is the same to the bit whichever run computed it.

    Each host works by itself, on its own devices, since the hosts' caches may hold different images.
    """

    def __init__(
        self, backbone: Backbone, execution: Execution, settings: Settings, weights: Weights, data: PreparedData
    ) -> None:
        self._devices = execution.devices.of_this_host()
        self._backbone = self._devices.local_copy(backbone)
        self._batch = execution.feature_batch * self._devices.mesh.size
        self._store, self._centre = data.store, data.centre
        self._title = f"{settings.backbone.name}, {self._centre.key}, {execution.precision}"
        self._packs = Packs(_folder(settings, weights, data, execution)) if settings.runtime.feature_cache else None

    def get(self, rows: np.ndarray, views: int = 1) -> np.ndarray:
        """[*rows.shape, views, D], where a second view is mirrored. A row of -1 gets zeros."""
        queries = np.zeros((*rows.shape, views, self._backbone.architecture.width), np.float32)
        real = rows >= 0
        for mirrored in range(views):
            keys = self._keys(rows[real], mirrored)
            found = self._packs.read(keys) if self._packs else {}
            lacking = {key: row for key, row in zip(keys, rows[real].tolist(), strict=True) if key not in found}
            for computed in self._compute(lacking, mirrored):
                found |= computed
            joined = np.frombuffer(b"".join(found[key] for key in keys), "<f4")
            queries[real, mirrored] = joined.reshape(-1, queries.shape[-1])
        return queries

    def fill(self, rows_by_view: list[np.ndarray]) -> int:
        """Computes what the cache lacks of the given rows, plain and then mirrored. Returns how many that was."""
        if self._packs is None:
            return 0
        lacking = [
            {key: row for key, row in zip(self._keys(rows, mirrored), rows, strict=True) if key not in self._packs}
            for mirrored, rows in enumerate(rows_by_view)
        ]
        done = 0
        with progress("Computing frozen features", sum(map(len, lacking))) as report:
            for mirrored, images in enumerate(lacking):
                for computed in self._compute(images, mirrored):
                    done += len(computed)
                    report(done)
                    if self._packs is None:
                        return done
        return done

    def _keys(self, rows: np.ndarray, mirrored: int) -> list[bytes]:
        digests = self._store.digests(rows).tolist()
        return [hashlib.sha256(f"{digest} {mirrored}".encode()).digest() for digest in digests]

    def _compute(self, images: dict[bytes, int], mirrored: int) -> Iterator[dict[bytes, bytes]]:
        """The queries of rows by their keys, a batch at a time."""
        keys, rows, size = list(images), np.array(list(images.values())), self._centre.size

        def start(first: int) -> Array:
            batch = np.pad(rows[first : first + self._batch], (0, self._batch), constant_values=-1)[: self._batch]
            pixels = self._store.load(batch, self._centre, (size, size))
            pixels = np.ascontiguousarray(pixels[:, :, ::-1]) if mirrored else pixels
            return _queries(self._backbone, self._devices.put(pixels, self._devices.batch_sharding()))

        if not keys:
            return
        try:
            upcoming = start(0)
            for first in range(0, len(keys), self._batch):
                # The next batch is read while the devices work on this one.
                current, last = upcoming, first + self._batch
                upcoming = start(last) if last < len(keys) else current
                queries = np.asarray(current, "<f4")
                computed = {key: query.tobytes() for key, query in zip(keys[first:last], queries, strict=False)}
                self._keep(computed)
                yield computed
        finally:
            self._keep({}, flush=True)

    def _keep(self, queries: dict[bytes, bytes], flush: bool = False) -> None:
        if self._packs is None:
            return
        try:
            for key, query in queries.items():
                self._packs.add(key, query)
            if flush:
                self._packs.flush()
            if not (title := self._packs.folder / TITLE_FILE).exists():
                with atomically(title) as partial:
                    partial.write_text(self._title, "utf-8")
        except OSError as error:  # A run can do without this cache, so a full or read-only disk does not stop it.
            note(f"Frozen features cannot be kept in the cache ({error.strerror}), so later runs compute them again.")
            self._packs = None


def _folder(settings: Settings, weights: Weights, data: PreparedData, execution: Execution) -> Path:
    shape = weights.backbone.architecture
    pixels = data.centre.key, shape.pixel_mean, shape.pixel_std
    fused = ["fused attention"] if execution.attention.platform else []
    identity = json.dumps([weights.fingerprint, shape.epsilon, *pixels, execution.precision, *fused])
    return cache_folder(settings.runtime) / FOLDER / hashlib.sha256(identity.encode()).hexdigest()[:16]


@jax.jit
def _queries(backbone: Backbone, images: Array) -> Array:
    return backbone.finish(backbone.embed(view(images, None, None, backbone.architecture.image_size)), 0)
