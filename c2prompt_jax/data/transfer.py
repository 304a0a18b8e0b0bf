"""Downloads one file over HTTP. A failed download resumes from the bytes received, in this run or the next."""

import hashlib
import os
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.messages import progress, say
from c2prompt_jax.base.storage import complete, locked, partial_file, stale_partial_files

_ATTEMPTS = 5  # Gives up after this many attempts in a row that bring no new bytes.
_RETRIED_STATUSES = (408, 425, 429)  # The HTTP statuses below 500 that are retried.


def download(url: str, sha256: str, path: Path, timeout: float) -> None:
    """Downloads `url` to `path`, which appears only once the file is complete and has the checksum."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_name(f".{path.name}.lock"), wait=True) as has_lock:
        if path.exists():
            return
        # Many clusters lock only within a host, so the lock gives this job only its own host's partial file.
        writer = hashlib.sha256(socket.gethostname().encode()).hexdigest()[:16] if has_lock else uuid.uuid4().hex
        partial = _take_over(partial_file(path, writer), path, timeout)
        try:
            resumed = partial.stat().st_size > 0
            _receive_all(url, partial, path.name, timeout)
            is_sound = checksum_of(partial) == sha256
            if resumed and not is_sound:  # What an earlier run left may be at fault.
                partial.write_bytes(b"")
                _receive_all(url, partial, path.name, timeout)
                is_sound = checksum_of(partial) == sha256
            if not is_sound:
                partial.unlink()
                raise C2PromptError(f"{url} does not have the SHA-256 checksum {sha256}, so it was discarded.")
            complete(partial, path)
        finally:
            with suppress(OSError):
                os.utime(partial, (0, 0))  # Marks what is left as stale, so that any job may go on from it.


def checksum_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _take_over(partial: Path, path: Path, timeout: float) -> Path:
    """Starts `partial` from the largest stale partial file, and removes the other stale ones."""
    for stale in stale_partial_files(path.parent, 4 * timeout + 60, path.name):
        with suppress(FileNotFoundError):  # Another job was quicker.
            if not partial.exists() or stale.stat().st_size > partial.stat().st_size:
                stale.replace(partial)
            elif stale != partial:
                stale.unlink()
    partial.touch()
    return partial


def _receive_all(url: str, partial: Path, name: str, timeout: float) -> None:
    import requests

    failures, most = 0, partial.stat().st_size
    with progress(name, 1) as report:
        while True:
            try:
                return _receive_rest(url, partial, timeout, report)
            except requests.RequestException as error:
                status = getattr(error.response, "status_code", 500)
                is_final = isinstance(error, ValueError) or (status < 500 and status not in _RETRIED_STATUSES)
                size = partial.stat().st_size
                failures, most = 0 if size > most else failures + 1, max(most, size)
                if is_final or failures >= _ATTEMPTS:
                    again = f", which goes on from the {size / 1e6:,.1f} MB that arrived" if size else ""
                    raise C2PromptError(
                        f"Could not download {url} ({first_line(error)}). Run the command again{again}, "
                        "set runtime.mirror, or fetch the file yourself and give it as data.path."
                    ) from error
                say(f"{name}: {type(error).__name__} after {size / 1e6:,.1f} MB. Trying again.")
                partial.touch()  # Shows other jobs that this one is alive.
                time.sleep(min(2**failures / 2, timeout))


def _receive_rest(url: str, partial: Path, timeout: float, report: Callable[[float], None]) -> None:
    import requests

    start = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=timeout) as response:
        if response.status_code == 416:  # There is nothing past `start`.
            return
        response.raise_for_status()
        start = start if response.status_code == 206 else 0  # A server may ignore the range, and send all.
        total = start + int(response.headers.get("Content-Length", 0))
        with partial.open("ab" if start else "wb") as file:
            for part in response.iter_content(2**16):
                file.write(part)
                report(min(1, file.tell() / total) if total else 0)
