"""A download retries, goes on from what it has, and leaves other jobs' files alone."""

import hashlib
import os
from dataclasses import replace

import filelock
import numpy as np
import pytest

import c2prompt_jax as c2
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.data.benchmarks import domainnet
from c2prompt_jax.data.download import Remote, fetch
from tests.pictures import mirror, write_files

CONTENT = np.random.default_rng(0).bytes(2**20)
REMOTE = Remote("http://127.0.0.1:1/big.zip", len(CONTENT), hashlib.sha256(CONTENT).hexdigest())


@pytest.fixture
def server(tmp_path):
    with mirror({"big.zip": CONTENT}, tmp_path) as server:
        server.runtime = RuntimeSettings(
            mirror=server.settings["runtime__mirror"], cache_dir=str(tmp_path / "cache"), download_timeout=0.3
        )
        server.folder = tmp_path / "cache/downloads" / REMOTE.sha256[:16]
        yield server


def assert_fetched(server, *others):
    assert fetch([REMOTE], server.runtime)[0].read_bytes() == CONTENT
    assert {file.name for file in server.folder.iterdir() if file.suffix != ".lock"} == {"big.zip", *others}


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_a_broken_transfer_goes_on_from_where_it_stopped(server, fault):
    server.faults = [fault, 503, fault]
    assert_fetched(server)
    assert server.starts == [0, 2**19, 2**19, 3 * 2**18]


def test_a_server_without_ranges_starts_again(server):
    server.faults = ["cut", "no ranges"]
    assert_fetched(server)


@pytest.mark.parametrize("has_locks", [True, False])
def test_the_next_run_goes_on_from_a_download_that_gave_up(server, has_locks, monkeypatch):
    def refuse(*arguments, **options):
        raise NotImplementedError

    if not has_locks:
        monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    server.faults = ["cut", *[503] * 5]
    with pytest.raises(c2.C2PromptError, match=r"503.*goes on from the 0\.5 MB"):
        fetch([REMOTE], server.runtime)
    assert_fetched(server)
    assert server.starts[-1] == 2**19


def test_a_missing_file_is_asked_for_once(server):
    with pytest.raises(c2.C2PromptError, match="404"):
        fetch([REMOTE._replace(url="absent.zip")], server.runtime)
    assert server.requests == ["absent.zip"]


@pytest.mark.parametrize(
    ("left", "starts"), [(CONTENT[:900], [900]), (CONTENT, [2**20]), (b"x" * 900, [900, 0])], ids=["part", "all", "bad"]
)
def test_only_stale_partial_files_are_taken_over_or_removed(server, left, starts):
    files = {".big.zip.a.partial": left, ".big.zip.b.partial": CONTENT[:5], ".big.zip.alive.partial": CONTENT[:2000]}
    write_files(server.folder, files)
    for name in "ab":
        os.utime(server.folder / f".big.zip.{name}.partial", (1, 1))
    assert_fetched(server, ".big.zip.alive.partial")
    assert server.starts == starts


def test_a_file_that_an_earlier_release_fetched_is_kept_if_it_has_the_checksum(server):
    write_files(server.folder.parent / "unpinned", {"big.zip": CONTENT})
    assert_fetched(server)
    assert not server.requests


def test_domainnets_true_sizes_are_announced(server):
    archives = [domainnet.remote(f"{domain}.zip") for domain in domainnet.DOMAINS]
    for wanted, size in (archives, r"18\.4 GB"), ([domainnet.remote("real.zip")], r"6\.1 GB"):
        with pytest.raises(c2.C2PromptError, match=size):
            fetch(wanted, server.runtime)
    with pytest.raises(c2.C2PromptError, match="404"):  # This one is small enough to need no yes.
        fetch([domainnet.remote("quickdraw.zip")], replace(server.runtime, assume_yes=False))


def test_domainnets_checksums_are_those_of_its_real_lists(assets):
    for file in (assets / "data/domainnet-lists").iterdir():
        content = file.read_bytes()
        assert domainnet.remote(file.name)[1:] == (len(content), hashlib.sha256(content).hexdigest())
