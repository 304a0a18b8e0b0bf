"""Real pictures for tests, and a server on the loopback interface to download them from."""

import hashlib
import io
import tarfile
import threading
import time
import zipfile
from contextlib import contextmanager, suppress
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from PIL import Image

import c2prompt_jax as c2
from c2prompt_jax.base.messages import audience
from c2prompt_jax.config import resolve
from c2prompt_jax.runner.preparation import prepare_data
from tests.toys import ROOT, toy_config


@cache
def fashion():
    with np.load(ROOT / "c2prompt_jax/data/fashion_mnist/subset.npz") as subset:
        return subset["images"], subset["labels"]


def picture(label, index):
    """A grey garment, 28 rows by 22 columns."""
    images, labels = fashion()
    return images[labels == label % 10][index % 90, :, 3:25]


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, kind, **options)
    return buffer.getvalue()


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def archived(files, kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz" if kind == "tar.gz" else "w") as archive:
            for name, content in files.items():
                member = tarfile.TarInfo(name)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def prepared(path=None, name="folder", arrays=None, **changes):
    """The data that a run would get, and the notes that it would show."""
    automatic = {"scenario__classes_per_task": None, "scenario__share": None}
    config = toy_config(data__name=name, data__path=path, **automatic | changes)
    with audience(quiet=True) as listening:
        return prepare_data(resolve(config), arrays), " ".join(listening.notes)


@contextmanager
def serving(handler):
    server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


@contextmanager
def mirror(files, folder):
    """Serves `files` by name, and yields the server, whose `settings` point a run at it.

    Each of its `faults` spoils one request: "cut" or "stall" half-way, "no ranges", or a status.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
            server.requests.append(self.path[1:])
            server.starts.append(start)
            content, fault = files.get(self.path[1:]), server.faults.pop(0) if server.faults else None
            if content is None or isinstance(fault, int) or start >= len(content):
                return self.send_error(404 if content is None else fault or 416)
            start = 0 if fault == "no ranges" else start
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(content) - start))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(content[start : (start + len(content)) // 2 if fault in ("cut", "stall") else None])
            return time.sleep(2 if fault == "stall" else 0)

        def log_message(self, *arguments):
            pass

    checksums = folder / "SHA256SUMS"
    checksums.write_text("".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in files.items()))
    with serving(Handler) as server:
        server.faults, server.requests, server.starts = [], [], []
        server.settings = {
            "runtime__mirror": f"http://127.0.0.1:{server.server_port}",
            "runtime__checksums": str(checksums),
            "runtime__cache_dir": str(folder / "cache"),
        }
        yield server


def garments():
    images, labels = fashion()
    return c2.Arrays(images[labels < 6], labels[labels < 6])
