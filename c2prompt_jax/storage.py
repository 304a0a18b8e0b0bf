"""Where things are cached, and writing a file so that a kill leaves either all of it or none."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from c2prompt_jax.settings import RuntimeSettings


def cache_folder(runtime: RuntimeSettings) -> Path:
    chosen = runtime.cache_dir or os.environ.get("C2PROMPT_CACHE") or platformdirs.user_cache_dir("c2prompt_jax")
    return Path(chosen).expanduser().absolute()


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
