"""Hands out images in a stored form. Files are decoded once, into the cache; arrays are resized as needed."""

import hashlib
import math
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import progress
from c2prompt_jax.base.packs import Packs
from c2prompt_jax.data.dataset import Encoded, Images
from c2prompt_jax.data.decoding import Form, PixelRange, decode, large_images_allowed, pixel_digest, to_rgb
from c2prompt_jax.data.files import READ_ERRORS

FOLDER = "images-v2"
_DETAILS = (("digest", "V32"), ("height", "<u4"), ("width", "<u4"), ("stored_width", "<u4"))
_WORKERS = min(16, os.cpu_count() or 1)
_PAGE = 64 * _WORKERS  # Images in flight, which bounds memory.
_TIMED_IMAGES = 3
_QUICK_SECONDS = 5e-4  # Faster images are decoded in one thread, since threads would only contend for the GIL.
_THREADED_PIXELS = 128 * 128  # Smaller images are resized in one thread, for the same reason.
_MOST_MISSING_NAMED = 20


class _Decoded(NamedTuple):
    key: bytes  # The checksum of the file.
    digest: bytes  # The checksum of the decoded pixels.
    height: int
    width: int
    pixels: dict[Form, np.ndarray]  # In the forms that the cache lacked.


class ImageStore:
    def __init__(self, images: Images, cache: Path, pixel_range: PixelRange = None) -> None:
        count = len(images.names if isinstance(images, Encoded) else images)
        self._images, self._cache, self._range = images, cache, pixel_range
        self._keys, self._digests = np.zeros(count, "V32"), np.zeros(count, "V32")
        self._shapes = np.zeros((count, 2), int)  # Zero for an image that has not been read.
        self._packs: dict[Form, Packs] = {}
        self._ready: dict[Form, np.ndarray] = {}

    @property
    def names(self) -> Sequence[str]:
        return (
            self._images.names
            if isinstance(self._images, Encoded)
            else [f"image {row}" for row in range(len(self._images))]
        )

    @property
    def cached_bytes(self) -> int:
        """What the prepared images take in the cache."""
        return sum(packs.size(set(self._keys[self._ready[form]].tolist())) for form, packs in self._packs.items())

    def prepare(self, needs: dict[Form, np.ndarray]) -> None:
        """Makes the given rows available in each form, or names every file that cannot be read."""
        if not isinstance(self._images, Encoded):
            rows = np.unique(np.concatenate(list(needs.values())))
            for row in rows[self._shapes[rows, 0] == 0].tolist():
                image = to_rgb(self._images[row], self._range)
                self._digests[row], self._shapes[row] = pixel_digest(image), (image.height, image.width)
            return
        for form in needs.keys() - self._packs.keys():
            self._packs[form] = Packs(self._cache / FOLDER / form.key, _DETAILS)
            self._ready[form] = np.zeros(len(self._keys), bool)
        lacking = {form: np.isin(np.arange(len(self._keys)), rows) & ~self._ready[form] for form, rows in needs.items()}
        self._decode_all(self._images, lacking)

    def load(self, rows: np.ndarray, form: Form, shape: tuple[int, int]) -> np.ndarray:
        """uint8 [*rows.shape, *shape, 3], each image in the top left corner. A row of -1 is blank."""
        loaded = np.zeros((rows.size, *shape, 3), np.uint8)
        positions = np.flatnonzero(rows >= 0)
        wanted = rows.ravel()[positions]
        images = self._images
        cached = self._read_cached(images, wanted, form) if isinstance(images, Encoded) else []

        def place(indices: np.ndarray) -> None:
            for index in indices:
                if isinstance(images, Encoded):
                    image = form.from_cache(cached[index])
                else:
                    image = form(to_rgb(images[int(wanted[index])], self._range))
                loaded[positions[index], : image.shape[0], : image.shape[1]] = image

        # One thread resizes fewer images in a second than an accelerator takes.
        workers = _WORKERS if math.prod(shape) >= _THREADED_PIXELS else 1
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(place, np.array_split(np.arange(len(wanted)), workers)))
        return loaded.reshape(*rows.shape, *shape, 3)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """Checksums of prepared images' pixels, as text."""
        return np.array([digest.hex() for digest in self._digests[rows].tolist()], str)

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """The full height and width [N, 2] of prepared images."""
        return np.asarray(self._shapes[rows])

    def quick_digests(self, rows: np.ndarray) -> np.ndarray:
        """Checksums that need no decoding: of the file's bytes, or empty if it cannot be read."""

        def digest(row: int) -> str:
            try:
                content = self._images.read(row) if isinstance(self._images, Encoded) else self._images[row].tobytes()
            except READ_ERRORS:
                return ""
            return hashlib.sha256(content).hexdigest()

        return np.array([digest(row) for row in rows.tolist()], str)

    def _read_cached(self, images: Encoded, rows: np.ndarray, form: Form) -> list[np.ndarray]:
        keys, packs = self._keys[rows].tolist(), self._packs[form]
        found = packs.read(keys)
        if any(key not in found for key in keys):
            # Decodes every image of the damaged cache files again, so that complete files replace them.
            lost = self._ready[form] & np.array([key not in packs for key in self._keys.tolist()])
            self._decode_all(images, {form: lost})
            found = packs.read(keys)
        if any(key not in found for key in keys):
            raise C2PromptError(f"The cache in {packs.folder} does not keep what is written. Set runtime.cache_dir.")
        return [np.frombuffer(found[key], np.uint8).reshape(-1, packs.details(key)[-1], 3) for key in keys]

    def _decode_all(self, images: Encoded, needs: dict[Form, np.ndarray]) -> None:
        """Decodes images into the cache. `needs` has, for each form, a boolean mask of the rows to decode."""

        def attempt(row: int) -> _Decoded | Exception:
            try:
                return self._decode(images, row, [form for form, mask in needs.items() if mask[row]])
            except Exception as error:  # Pillow's decoders raise many kinds.
                return error.with_traceback(None)

        rows, failures = np.flatnonzero(np.any(list(needs.values()), axis=0)), {}
        with (
            ThreadPoolExecutor(_WORKERS) as pool,
            large_images_allowed(),
            progress("Reading images", len(rows)) as report,
        ):
            for start in range(0, len(rows), _PAGE):
                page = rows[start : start + _PAGE].tolist()
                outcomes = _attempt_all(attempt, page, pool)
                for row in page:
                    if isinstance(outcome := outcomes[row], Exception):
                        failures[images.names[row]] = outcome
                    else:
                        self._keep(row, outcome)
                report(min(start + _PAGE, len(rows)))
        for packs in self._packs.values():
            packs.flush()
        if failures:
            raise C2PromptError(_describe(failures))
        for form, mask in needs.items():
            self._ready[form] |= mask

    def _decode(self, images: Encoded, row: int, forms: list[Form]) -> _Decoded:
        is_known = self._shapes[row, 0] > 0
        content = None if is_known else images.read(row)
        key = self._keys[row].tobytes() if content is None else self._key(content)
        if not (lacking := [form for form in forms if key not in self._packs[form]]):
            digest, height, width, _ = self._packs[forms[0]].details(key)
            return _Decoded(key, digest, height, width, {})
        content = images.read(row) if content is None else content
        if is_known and self._key(content) != key:
            raise ValueError("it has changed since the run started")
        image = to_rgb(decode(content), self._range)
        pixels = {form: form.for_cache(image) for form in lacking}
        return _Decoded(key, pixel_digest(image), image.height, image.width, pixels)

    def _key(self, content: bytes) -> bytes:
        return hashlib.sha256(content + repr(self._range).encode() if self._range else content).digest()

    def _keep(self, row: int, decoded: _Decoded) -> None:
        key, digest, height, width, by_form = decoded
        self._keys[row], self._digests[row], self._shapes[row] = key, digest, (height, width)
        for form, pixels in by_form.items():
            self._packs[form].add(key, pixels.tobytes(), digest, height, width, pixels.shape[1])


def _attempt_all(
    attempt: Callable[[int], _Decoded | Exception], rows: list[int], pool: ThreadPoolExecutor
) -> dict[int, _Decoded | Exception]:
    """Calls `attempt` on each row. The first few calls are timed, to decide whether threads will help."""
    started = time.monotonic()
    outcomes = {row: attempt(row) for row in rows[:_TIMED_IMAGES]}
    workers = 1 if time.monotonic() - started < _TIMED_IMAGES * _QUICK_SECONDS else _WORKERS
    # Workers take turns, so that together they read an archive or a Parquet file in order.
    parts = [rows[_TIMED_IMAGES + first :: workers] for first in range(workers)]
    for done in pool.map(lambda part: {row: attempt(row) for row in part}, parts):
        outcomes |= done
    return outcomes


def _describe(failures: dict[str, Exception]) -> str:
    missing = [name for name, error in failures.items() if isinstance(error, FileNotFoundError)]
    lines = [f"{name}: {error}" for name, error in failures.items() if not isinstance(error, FileNotFoundError)]
    lines += [f"{name}: no such file" for name in missing[:_MOST_MISSING_NAMED]]
    if len(missing) > _MOST_MISSING_NAMED:
        lines.append(
            f"and {len(missing) - _MOST_MISSING_NAMED} more that are missing; the copy may be only half unpacked"
        )
    return "\n  ".join([f"Replace or remove these images ({len(failures)}), which cannot be read:", *lines])
