"""Fetches the benchmarks' files into the cache. A file gets its name only once it is whole and checked."""

import logging
import sys
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from c2prompt_jax.errors import C2PromptError
from c2prompt_jax.messages import progress, say
from c2prompt_jax.settings import RuntimeSettings
from c2prompt_jax.storage import atomically, cache_folder, locked

_ASK_ABOVE_BYTES = 5e9


class Remote(NamedTuple):
    url: str
    size: float  # In bytes. It is only announced, so it may be an estimate.
    sha256: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(remotes: Sequence[Remote], runtime: RuntimeSettings) -> list[Path]:
    """The cached path of each file. What is missing is downloaded, after its size has been stated."""
    remotes = _redirected(remotes, runtime)
    # A folder for each checksum keeps a mirror's own edition of a file from ever standing in for the official one.
    paths = [
        cache_folder(runtime) / "downloads" / (remote.sha256 or "unpinned")[:16] / remote.name for remote in remotes
    ]
    missing = [(remote, path) for remote, path in zip(remotes, paths, strict=True) if not path.exists()]
    if missing:
        announce(sum(remote.size for remote, _ in missing), cache_folder(runtime) / "downloads", runtime)
    for remote, path in missing:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.with_name(f".{path.name}.lock"), wait=True):
            if not path.exists():
                _download(remote, path, runtime.download_timeout)
    return paths


def announce(size: float, folder: Path, runtime: RuntimeSettings) -> None:
    """States the size of a download, and asks for a yes to a large one."""
    amount = f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
    if size > _ASK_ABOVE_BYTES and not runtime.assume_yes:
        question = f"This downloads about {amount} to {folder}."
        if not (
            sys.stdin and sys.stdin.isatty() and input(f"{question} Go on? [y/N] ").strip().lower() in ("y", "yes")
        ):
            raise C2PromptError(f"{question} Agree with --yes (runtime.assume_yes), or give your copy as data.path.")
    say(f"Downloading about {amount} to {folder}")


def _redirected(remotes: Sequence[Remote], runtime: RuntimeSettings) -> list[Remote]:
    checksums = {}
    if runtime.checksums:
        try:
            lines = [
                line.split(maxsplit=1)
                for line in Path(runtime.checksums).expanduser().read_text("utf-8-sig").splitlines()
            ]
            checksums = {Path(name.strip(" *")).name: f"{int(digest, 16):064x}" for digest, name in filter(None, lines)}
        except (OSError, ValueError) as error:
            raise C2PromptError(f"runtime.checksums must be a file as sha256sum prints it: {error}") from error
    return [
        remote._replace(
            url=f"{runtime.mirror.rstrip('/')}/{remote.name}" if runtime.mirror else remote.url,
            sha256=checksums.get(remote.name, remote.sha256),
        )
        for remote in remotes
    ]


class _Meter:
    """The progress bar that pooch expects, on top of ours."""

    def __init__(self, report: Callable[[float], None]) -> None:
        self.report, self.total, self.received = report, 0, 0

    def update(self, size: int) -> None:
        self.received += size
        self.report(min(1, self.received / self.total) if self.total else 0)

    def reset(self) -> None:
        self.received = 0

    def close(self) -> None:
        self.report(1)


def _download(remote: Remote, path: Path, timeout: float) -> None:
    import pooch

    for leftover in path.parent.glob(f".{path.name}.*.partial"):
        leftover.unlink()
    pooch.get_logger().setLevel(logging.ERROR)
    with atomically(path) as partial, progress(remote.name, 1) as report:
        try:
            pooch.HTTPDownloader(progressbar=_Meter(report), chunk_size=2**16, timeout=timeout)(
                remote.url, str(partial), None
            )
        except OSError as error:
            raise C2PromptError(
                f"Could not download {remote.url} ({error}). Run the command again, "
                "set runtime.mirror, or fetch the file yourself and give it as data.path."
            ) from error
        if remote.sha256 and pooch.file_hash(str(partial)) != remote.sha256:
            raise C2PromptError(
                f"{remote.url} does not have the SHA-256 checksum {remote.sha256}, so it was discarded."
            )
        if path.suffix == ".zip" and not zipfile.is_zipfile(partial):
            raise C2PromptError(f"{remote.url} did not arrive as a whole zip archive, so it was discarded. Try again.")
