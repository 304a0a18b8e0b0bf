"""Hands out images in a stored form. Files are decoded once, into the cache; arrays are resized as needed."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from c2prompt_jax.data.cache import Facts, Packs
from c2prompt_jax.data.dataset import Encoded, Images
from c2prompt_jax.data.decoding import Form, decode, from_array, large_images_allowed, pixel_digest
from c2prompt_jax.data.files import READ_ERRORS
from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import progress

_WORKERS = min(16, os.cpu_count() or 1)
_PAGE = 16 * _WORKERS  # Images in flight, which bounds memory.
_MISSING_NAMED = 20


class ImageStore:
    def __init__(self, images: Images, cache: Path) -> None:
        self._images, self._cache = images, cache
        self._facts: dict[int, Facts] = {}
        self._keys: dict[int, str] = {}
        self._packs: dict[Form, Packs] = {}

    @property
    def names(self) -> Sequence[str]:
        return (
            self._images.names
            if isinstance(self._images, Encoded)
            else [f"image {row}" for row in range(len(self._images))]
        )

    @property
    def cached_bytes(self) -> int:
        """The size of the packs that hold the prepared images."""
        return sum(packs.size(self._keys.values()) for packs in self._packs.values())

    def prepare(self, needs: dict[Form, np.ndarray]) -> None:
        """Makes the given rows available in each form, or names every file that cannot be read."""
        forms_of: dict[int, list[Form]] = {}
        for form, rows in needs.items():
            for row in np.unique(rows).tolist():
                forms_of.setdefault(row, []).append(form)
        if isinstance(self._images, Encoded):
            self._packs |= {form: Packs(self._cache, form.key) for form in needs if form not in self._packs}
            self._decode_all(self._images, forms_of)
            return
        for row in forms_of.keys() - self._facts.keys():
            image = from_array(self._images[row])
            self._facts[row] = Facts(pixel_digest(image), image.height, image.width)

    def load(self, rows: np.ndarray, form: Form, shape: tuple[int, int]) -> np.ndarray:
        """uint8 [*rows.shape, *shape, 3], each image in the top left corner. A row of -1 is blank."""
        loaded = np.zeros((rows.size, *shape, 3), np.uint8)
        positions = np.flatnonzero(rows >= 0)
        wanted = rows.ravel()[positions].tolist()
        if isinstance(self._images, Encoded):
            images = self._packs[form].read([self._keys[row] for row in wanted])
        else:
            images = [form(from_array(self._images[row])) for row in wanted]
        for position, image in zip(positions, images, strict=True):
            loaded[position, : image.shape[0], : image.shape[1]] = image
        return loaded.reshape(*rows.shape, *shape, 3)

    def digests(self, rows: np.ndarray) -> np.ndarray:
        """Checksums of prepared images' pixels."""
        return np.array([self._facts[row].digest for row in rows.tolist()], str)

    def shapes(self, rows: np.ndarray) -> np.ndarray:
        """The full height and width [N, 2] of prepared images."""
        return np.array([self._facts[row][1:] for row in rows.tolist()], int).reshape(-1, 2)

    def quick_digests(self, rows: np.ndarray) -> np.ndarray:
        """Checksums that need no decoding: of the file's bytes, or empty if it cannot be read."""

        def digest(row: int) -> str:
            try:
                content = self._images.read(row) if isinstance(self._images, Encoded) else self._images[row].tobytes()
            except READ_ERRORS:
                return ""
            return hashlib.sha256(content).hexdigest()

        return np.array([digest(row) for row in rows.tolist()], str)

    def _decode_all(self, images: Encoded, forms_of: dict[int, list[Form]]) -> None:
        def work(row: int) -> tuple[str, Facts, dict[Form, np.ndarray]] | Exception:
            try:
                content = None if row in self._keys else images.read(row)
                key = self._keys[row] if content is None else hashlib.sha256(content).hexdigest()
                lacking = [form for form in forms_of[row] if key not in self._packs[form].facts]
                if not lacking:
                    return key, self._packs[forms_of[row][0]].facts[key], {}
                image = decode(images.read(row) if content is None else content)
                return (
                    key,
                    Facts(pixel_digest(image), image.height, image.width),
                    {form: form(image) for form in lacking},
                )
            except Exception as error:  # Pillow's decoders raise many kinds.
                return error.with_traceback(None)

        rows, failures = sorted(forms_of), {}
        with (
            ThreadPoolExecutor(_WORKERS) as pool,
            large_images_allowed(),
            progress("Reading images", len(rows)) as report,
        ):
            for start in range(0, len(rows), _PAGE):
                page = rows[start : start + _PAGE]
                for row, outcome in zip(page, list(pool.map(work, page)), strict=True):
                    if isinstance(outcome, Exception):
                        failures[images.names[row]] = outcome
                        continue
                    self._keys[row], self._facts[row], decoded = outcome
                    for form, pixels in decoded.items():
                        self._packs[form].add(self._keys[row], pixels, self._facts[row])
                report(start + len(page))
        for packs in self._packs.values():
            packs.flush()
        if failures:
            raise C2PromptError(_describe(failures))


def _describe(failures: dict[str, Exception]) -> str:
    missing = [name for name, error in failures.items() if isinstance(error, FileNotFoundError)]
    lines = [f"{name}: {error}" for name, error in failures.items() if not isinstance(error, FileNotFoundError)]
    lines += [f"{name}: no such file" for name in missing[:_MISSING_NAMED]]
    if len(missing) > _MISSING_NAMED:
        lines.append(f"and {len(missing) - _MISSING_NAMED} more that are missing; the copy may be only half unpacked")
    return "\n  ".join([f"Replace or remove these images ({len(failures)}), which cannot be read:", *lines])
