"""A folder, zip or tar archive as names and bytes. Archives are read in place, so no member is ever unpacked."""

import gzip
import hashlib
import os
import re
import shutil
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.storage import atomically, local_path
from c2prompt_jax.data.dataset import Encoded

Files = dict[str, Callable[[], bytes]]

READ_ERRORS = (OSError, EOFError, zlib.error, zipfile.BadZipFile, tarfile.TarError)
_CLUTTER = re.compile(r"(^|/)(\.|(__macosx|thumbs\.db|desktop\.ini)(/|$))", re.IGNORECASE)
_ARCHIVES = (".zip", ".tar", ".tar.gz", ".tgz")


def existing(path: str) -> Path:
    found = local_path(path, "data.path")
    if not found.exists():
        raise C2PromptError(f"data.path is {path}, which does not exist.")
    return found


def is_archive(path: Path) -> bool:
    return path.name.lower().endswith(_ARCHIVES)


def is_clutter(name: str) -> bool:
    """Whether an operating system or a notebook left this file, or a folder above it."""
    return _CLUTTER.search(name) is not None


def find(folder: Path, *names: str, depth: int = 2) -> Path | None:
    """The shallowest entry under `folder` with one of the lower-case `names`, whatever its own letter case."""
    level = [folder]
    for _ in range(depth):
        level = [
            entry
            for parent in level
            if parent.is_dir() and os.access(parent, os.R_OK)
            for entry in sorted(parent.iterdir())
        ]
        for name in names:
            for entry in level:
                if entry.name.lower() == name:
                    return entry
    return None


def reader_of(files: Files, name: str) -> Callable[[], bytes]:
    """The reader of a file. A missing file fails only when read, so that all unreadable files are listed at once."""
    return files.get(name, _missing)


def as_images(files: Files, names: Sequence[str]) -> Encoded:
    return Encoded(names, lambda row: reader_of(files, names[row])())


def _missing() -> bytes:
    raise FileNotFoundError("no such file")


def open_files(path: Path, cache: Path) -> Files:
    """A reader for each file under `path`, by its relative name."""
    if not path.is_dir() and not is_archive(path):
        raise C2PromptError(f"{path} is neither a folder nor an archive ({', '.join(_ARCHIVES)}).")
    try:
        entries = (
            _in_folder(path)
            if path.is_dir()
            else _in_zip(path)
            if path.suffix.lower() == ".zip"
            else _in_tar(path, cache)
        )
        files = dict(entries)
    except READ_ERRORS as error:
        remedy = "" if path.is_dir() else " If it is cut off or damaged, get it again."
        raise C2PromptError(f"Cannot read {path}: {error}.{remedy}") from error
    # Some Windows tools write an archive's paths with backslashes. Anywhere else one is part of a name.
    separator = "/" if any("/" in name for name in files) else "\\"
    files = {name.replace(separator, "/").removeprefix("./").lstrip("/"): read for name, read in files.items()}
    return {name: files[name] for name in sorted(files) if not is_clutter(name)}


def _in_folder(root: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    def fail(error: OSError) -> None:
        raise error

    for folder, subfolders, names in os.walk(root, followlinks=True, onerror=fail):
        here = Path(folder)
        above = {here.resolve(), *here.resolve().parents}
        subfolders[:] = [name for name in subfolders if not is_clutter(name) and (here / name).resolve() not in above]
        prefix = here.relative_to(root).as_posix()
        for name in names:
            yield f"{prefix}/{name}", partial(_read_file, folder, name)


def _read_file(folder: str, name: str) -> bytes:
    with open(f"{folder}/{name}", "rb", buffering=0) as file:  # noqa: PTH123  A Path costs more than a small file.
        return file.readall()


def _in_zip(path: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    archive = zipfile.ZipFile(path)
    for member in archive.infolist():
        if not member.is_dir():
            yield member.filename, partial(archive.read, member)


def _in_tar(path: Path, cache: Path) -> Iterator[tuple[str, Callable[[], bytes]]]:
    if path.suffix.lower() != ".tar":
        path = _decompressed(path, cache)

    def read(member: tarfile.TarInfo) -> bytes:
        with path.open("rb") as file:
            file.seek(member.offset_data)
            return file.read(member.size)

    with tarfile.open(path, "r:") as archive:
        yield from ((member.name, partial(read, member)) for member in archive if member.isfile())
        # tarfile takes an archive that is cut at a member's header for a whole one.
        if archive.offset + tarfile.BLOCKSIZE > path.stat().st_size:
            raise tarfile.ReadError("unexpected end of data")


def _decompressed(path: Path, cache: Path) -> Path:
    """A plain copy in the cache, since gzip cannot be read out of order."""
    with path.open("rb") as file:
        plain = cache / "archives" / f"{hashlib.file_digest(file, 'sha256').hexdigest()}.tar"
    if not plain.exists():
        with atomically(plain) as partial_file, gzip.open(path) as source, partial_file.open("wb") as target:
            shutil.copyfileobj(source, target)
    return plain
