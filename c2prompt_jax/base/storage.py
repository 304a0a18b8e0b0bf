"""Where things are cached, locks, and writing a file so that a kill leaves either all of it or none."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import note
from c2prompt_jax.base.settings import RuntimeSettings


def local_path(path: str | os.PathLike[str], what: str) -> Path:
    """The absolute path. A URL is refused, since `Path` would take it for a folder named `gs:`."""
    if re.match(r"\s*[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(path)):  # One letter is a Windows drive.
        raise C2PromptError(
            f"{what} must be on this machine, but {path} is a URL. Copy it here, or mount it, as gcsfuse does."
        )
    return Path(path).expanduser().absolute()


def cache_folder(runtime: RuntimeSettings) -> Path:
    if runtime.cache_dir:
        return local_path(runtime.cache_dir, "runtime.cache_dir")
    return local_path(os.environ.get("C2PROMPT_CACHE") or platformdirs.user_cache_dir("c2prompt_jax"), "C2PROMPT_CACHE")


@contextmanager
def locked(path: Path, wait: bool) -> Iterator[bool]:
    """Holds a lock until the block ends or this process dies. Raises BlockingIOError if another process holds it.

    A mounted drive may have no locks. A marker file would outlive a lost machine there, so then this yields False.
    """
    lock = filelock.FileLock(path, thread_local=False, fallback_to_soft=False, preserve_lock_file=True)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        raise BlockingIOError from None
    except (OSError, NotImplementedError):
        path.open("ab").close()  # A folder that cannot be written is another matter, and raises here.
        note("This file system has no locks, so take care not to run the same experiment twice at once.")
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yields a path to write to, which takes the place of `path` once the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_file(path, uuid.uuid4().hex)
    try:
        yield partial
        complete(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def partial_file(path: Path, writer: str) -> Path:
    return path.with_name(f".{path.name}.{writer}.partial")


def complete(partial: Path, path: Path) -> None:
    with partial.open("rb+") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def stale_partial_files(folder: Path, seconds: float, name: str = "*") -> list[Path]:
    """The partial files not written to for `seconds`, the largest first. A younger one may be another job's."""
    sizes = {}
    for file in folder.glob(f".{name}.*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - (status := file.stat()).st_mtime > seconds:
                sizes[file] = status.st_size
    return sorted(sizes, key=sizes.__getitem__, reverse=True)
