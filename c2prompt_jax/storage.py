"""Where things are cached, and writing a file so that a kill leaves either all of it or none."""

import fcntl
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import platformdirs

from c2prompt_jax.messages import note
from c2prompt_jax.settings import RuntimeSettings


def cache_folder(runtime: RuntimeSettings) -> Path:
    chosen = runtime.cache_dir or os.environ.get("C2PROMPT_CACHE") or platformdirs.user_cache_dir("c2prompt_jax")
    return Path(chosen).expanduser().absolute()


def locked(path: Path, wait: bool) -> IO[bytes]:
    """A file that this process holds until it closes it or dies. Raises BlockingIOError if another does.

    A mounted drive may have no locks. A marker file would outlive a lost machine there, so nothing is held.
    """
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        file.close()
        raise
    except OSError:
        note("This file system has no locks, so take care not to run the same experiment twice at once.")
    return file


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
