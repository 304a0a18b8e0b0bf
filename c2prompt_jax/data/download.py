"""Fetches the benchmarks' files into the cache. A file gets its name only once it is whole and checked."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import amount, say
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.base.storage import cache_folder, local_path
from c2prompt_jax.data.transfer import checksum_of, download

_ASK_ABOVE_BYTES = 5e9


class Remote(NamedTuple):
    url: str
    size: int  # In bytes.
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(remotes: Sequence[Remote], runtime: RuntimeSettings) -> list[Path]:
    """The cached path of each file. What is missing is downloaded, after its size has been stated."""
    remotes, folder = _redirected(remotes, runtime), cache_folder(runtime) / "downloads"
    # A folder for each checksum keeps a mirror's own edition of a file from ever standing in for the official one.
    paths = [folder / remote.sha256[:16] / remote.name for remote in remotes]
    for remote, path in zip(remotes, paths, strict=True):
        # Earlier releases knew no checksums for DomainNet. Its 18 GB need not be fetched again.
        earlier = folder / "unpinned" / remote.name
        if not path.exists() and earlier.exists() and checksum_of(earlier) == remote.sha256:
            path.parent.mkdir(exist_ok=True)
            earlier.replace(path)
    missing = [(remote, path) for remote, path in zip(remotes, paths, strict=True) if not path.exists()]
    if missing:
        announce(sum(remote.size for remote, _ in missing), folder, runtime)
    for remote, path in missing:
        download(remote.url, remote.sha256, path, runtime.download_timeout)
    return paths


def announce(size: float, folder: Path, runtime: RuntimeSettings) -> None:
    """States the size of a download, and asks for a yes to a large one."""
    if size > _ASK_ABOVE_BYTES and not runtime.assume_yes:
        question = f"This downloads about {amount(size)} to {folder}."
        if not (
            sys.stdin and sys.stdin.isatty() and input(f"{question} Go on? [y/N] ").strip().lower() in ("y", "yes")
        ):
            raise C2PromptError(f"{question} Agree with --yes (runtime.assume_yes), or give your copy as data.path.")
    say(f"Downloading about {amount(size)} to {folder}")


def _redirected(remotes: Sequence[Remote], runtime: RuntimeSettings) -> list[Remote]:
    checksums = {}
    if runtime.checksums:
        file = local_path(runtime.checksums, "runtime.checksums")
        try:
            lines = [line.split(maxsplit=1) for line in file.read_text("utf-8-sig").splitlines()]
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
