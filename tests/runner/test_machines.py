"""Other people's machines: their versions, mounts and launchers, and `c2prompt check`."""

import errno
import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import jax
import pytest

import c2prompt_jax as c2
from c2prompt_jax import cli
from c2prompt_jax.backbone.compatibility import require_matching_flax
from c2prompt_jax.base import machine
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.base.storage import local_path
from c2prompt_jax.testing import machine_check
from tests.colours import colour_config, colours
from tests.toys import ROOT, launch, toy_flags

pytestmark = pytest.mark.slow


def keys_of(findings):
    return {
        name: keys_of(value) if isinstance(value, dict) else None for name, value in findings.items() if name != "kinds"
    }


def test_the_check_passes_and_keeps_its_findings(tmp_path, capsys, monkeypatch):
    config = machine_check._config
    monkeypatch.setattr(
        machine_check, "_config", lambda backbone, *sizes, **named: config("random:tiny", *sizes, **named)
    )
    monkeypatch.setattr(machine_check, "_ROUND_SECONDS", 0.1)
    assert cli.main(["check", f"--workdir={tmp_path / 'new/runs'}", f"--json={tmp_path / 'check.json'}"]) == 0
    output, found = capsys.readouterr().out, json.loads((tmp_path / "check.json").read_text())
    assert all(
        part in output
        for part in (f"jax {jax.__version__}", jax.devices()[0].device_kind, "images a second", "imagenet_r")
    )
    assert "from the arrays" not in output
    assert found["steps"]["float32"]["difference"] < 1e-4 < found["steps"]["bfloat16"]["difference"]
    assert found.pop("attention")["choice"].startswith(
        "plain" if jax.default_backend() == "cpu" else ""
    )  # A later key.
    assert keys_of(found) == keys_of(json.loads((ROOT / "tests/samples/check-format-1.json").read_text()))
    assert [file.name for file in tmp_path.iterdir()] == ["check.json"]


def test_the_check_finds_a_device_that_computes_wrongly_and_a_folder_that_cannot_be_used(tmp_path, monkeypatch):
    engine = machine_check._engine

    def rounding_to_bfloat16(config, depth):
        made = engine(config, depth)
        if config.runtime.devices is None:  # Any but the reference.
            made.execution = replace(made.execution, precision="bfloat16")
        return made

    monkeypatch.setattr(machine_check, "_engine", rounding_to_bfloat16)
    (tmp_path / "file").touch()
    with pytest.raises(c2.C2PromptError, match=r"(?s)Checkpoint: Could not save.*Step in float32: its update differs"):
        c2.check(tmp_path / "file/runs", json_file=tmp_path / "check.json", quick=True)
    found = json.loads((tmp_path / "check.json").read_text())
    assert (found["passed"], len(found["failures"]), found["speed"]) == (False, 2, None)


@pytest.mark.parametrize(
    ("jax_version", "flax", "works"),
    [
        ("0.11.2", "0.11.2", False),
        ("0.11.0", "0.12.6", False),
        ("0.12.2.dev20261201", "0.12.0", False),
        ("0.11.2", "0.12.7", True),
        ("0.11.2", "0.12.10", True),
        ("0.7.2", "0.11.2", True),
        ("0.10.2", "0.11.2", True),
    ],
)
def test_a_flax_that_is_too_old_for_its_jax_gets_the_pip_command(monkeypatch, jax_version, flax, works):
    monkeypatch.setattr(metadata, "version", {"jax": jax_version, "jaxlib": jax_version, "flax": flax}.get)
    if works:
        assert require_matching_flax() is None
        return
    with pytest.raises(c2.C2PromptError, match=f'pip install "flax>=0.12.7" jax=={jax_version} jaxlib=={jax_version}'):
        require_matching_flax()


def test_a_mount_that_renames_no_folder_is_found_before_training(tmp_path, monkeypatch):
    def as_gcsfuse(rename):
        def refusing(source, target, **options):
            if Path(source).is_dir():
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE), os.fspath(source), None, os.fspath(target))
            return rename(source, target, **options)

        return refusing

    with monkeypatch.context() as patch, pytest.raises(c2.C2PromptError, match="--rename-dir-limit"):
        patch.setattr(os, "rename", as_gcsfuse(os.rename))
        patch.setattr(os, "replace", as_gcsfuse(os.replace))
        patch.delattr("c2prompt_jax.runner.engine.Engine.fill_features")
        c2.run(colour_config("ncm"), tmp_path, data=colours())
    c2.run(colour_config("ncm"), tmp_path, data=colours())
    assert not list(tmp_path.glob(".trial*"))


NO_LOCKS = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
int flock(int file, int operation) { errno = ENOSYS; return -1; }
int fcntl(int file, int command, ...) {
    if (command == F_OFD_SETLK || command == F_OFD_SETLKW) { errno = ENOSYS; return -1; }
    __builtin_va_list rest;
    __builtin_va_start(rest, command);
    return ((int (*)(int, int, void *))dlsym(RTLD_NEXT, "fcntl"))(file, command, __builtin_va_arg(rest, void *));
}
int fcntl64(int file, int command, ...) __attribute__((alias("fcntl")));
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_a_mount_that_refuses_every_lock_is_found_before_training(tmp_path):
    library = tmp_path / "no_locks.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, "-x", "c", "-"], input=NO_LOCKS, text=True, check=True)
    process = launch(*toy_flags(), f"--workdir={tmp_path / 'run'}", env={"LD_PRELOAD": str(library)})
    output = process.communicate()[0]
    assert process.returncode == 1
    assert "-o flock" in output
    assert "Round 0" not in output
    assert "Traceback" not in output


@pytest.mark.parametrize(
    "flags",
    [
        ["--config=folder", "--config.data.path=gs://bucket/images"],
        [
            "--config=cifar100",
            "--config.data.name=tfds:cifar100",
            "--config.backbone.name=random:tiny",
            "--config.data.path=gs://bucket/tfds",
        ],
        ["--config=quickstart", "--config.runtime.cache_dir=gs://bucket/cache"],
        ["--config=quickstart", "--workdir=s3://bucket/run"],
        ["data", "--config.runtime.cache_dir=gs://bucket/cache"],
        ["sweep", "--config=quickstart", "--config.runtime.cache_dir=gs://bucket/cache"],
        ["check", "--json=gs://bucket/check.json"],
        ["export", f"{ROOT}/tests/samples/workdir-format-2", "gs://bucket/model"],
        ["report", f"{ROOT}/tests/samples/workdir-format-2", "--output=gs://bucket/report"],
        ["predict", f"{ROOT}/tests/samples/workdir-format-2", "gs://bucket/photo.jpg"],
    ],
)
def test_a_url_never_becomes_a_local_folder(flags, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(flags) == 1
    assert "is a URL" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_url_is_known_after_pathlib_has_had_it_and_a_windows_drive_is_none():
    with pytest.raises(c2.C2PromptError, match="is a URL"):
        local_path(Path("gs://bucket/cache"), "It")
    assert local_path("C:/images", "It").name == "images"


@pytest.mark.parametrize(("variable", "bound"), [(None, "127.0.0.1:1234"), ("127.0.0.2:99", "127.0.0.2:99")])
def test_the_coordinator_binds_where_the_environment_says(monkeypatch, variable, bound):
    given = {}
    monkeypatch.setattr(jax.distributed, "initialize", lambda *address, **options: given.update(options))
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", variable or "")
    machine.join_hosts(RuntimeSettings(coordinator="127.0.0.1:1234", processes=2, process_id=0))
    assert given["coordinator_bind_address"] == bound


def run_after(preamble, *flags, **variables):
    code = f"import sys\n{preamble}\nfrom c2prompt_jax import cli\nsys.exit(cli.main())"
    command = [sys.executable, "-c", code, *flags]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_dry_run_works_when_jax_platforms_leaves_out_the_cpu():
    stand_in = "from jax._src import xla_bridge as b\nb.register_backend_factory('accelerator', b.make_cpu_client)"
    assert "TFLOP" in run_after(stand_in, *toy_flags("powder"), "--dry-run", JAX_PLATFORMS="accelerator")


def test_a_run_needs_nothing_that_windows_lacks(tmp_path):
    """Libraries choose their own ways by platform, so they are imported first."""
    libraries = "import os, filelock, jax, orbax.checkpoint, psutil"
    preamble = f"{libraries}\nsys.modules['fcntl'] = sys.modules['resource'] = None\ndel os.sysconf"
    assert "Test accuracy" in run_after(preamble, *toy_flags("powder"), f"--workdir={tmp_path}")


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_many_runs_in_one_process_do_not_use_up_its_memory_maps(monkeypatch):
    def maps_after_a_run(batch_size):
        c2.run(colour_config("linear", train__batch_size=batch_size), data=colours())
        return len(Path("/proc/self/maps").read_bytes().splitlines())

    jax.clear_caches()
    first, second = maps_after_a_run(2), maps_after_a_run(3)
    monkeypatch.setattr(machine, "_MOST_MEMORY_MAPS", first)
    assert second > first
    assert max(maps_after_a_run(size) for size in (4, 5, 6)) < second
