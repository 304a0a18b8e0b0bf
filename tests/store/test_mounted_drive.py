"""A folder like a mounted Drive: no locks, and a folder is renamed file by file. The runtime dies during a rename."""

import json
import os
import subprocess
import sys

import pytest

import c2prompt_jax as c2
from c2prompt_jax.store.checkpoints import Checkpoints
from tests.pictures import archived, encoded, mirror, picture
from tests.toys import ROOT

ON_A_DRIVE = """
import errno, fcntl, os, shutil, sys
from pathlib import Path

def no_locks(*arguments):
    raise OSError(errno.ENOSYS, "Function not implemented")

def piecemeal(rename):
    def move(source, target, **options):
        source, target = Path(source), Path(target)
        if not source.is_dir():
            return rename(source, target, **options)
        files = sorted(file for file in source.rglob("*") if file.is_file())
        for index, file in enumerate(files):
            if target.name == os.environ["DIE_IN"] and index == len(files) // 2:
                os._exit(9)
            (target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            rename(file, target / file.relative_to(source))
        shutil.rmtree(source)
    return move

fcntl.flock, os.rename, os.replace = no_locks, piecemeal(os.rename), piecemeal(os.replace)
from c2prompt_jax import cli
if not os.environ["DIE_IN"]:
    import c2prompt_jax.data.store
    del c2prompt_jax.data.store.decode
sys.exit(cli.main())
"""


def imagenet_r_files():
    listed = {
        split: [(f"imagenet-r/n0{label}/art_{index}.png", label, index) for label in range(4) for index in indices]
        for split, indices in (("train", range(10)), ("test", range(10, 15)))
    }
    images = {name: encoded(picture(label, index)) for rows in listed.values() for name, label, index in rows}
    lists = {
        f"imagenet-r_{split}.yaml": json.dumps(
            {"data": [f"data/{row[0]}" for row in rows], "targets": [row[1] for row in rows]}
        ).encode()
        for split, rows in listed.items()
    }
    return {"imagenet-r.tar": archived(images, "tar"), **lists}


@pytest.mark.slow
def test_a_lost_runtime_resumes_from_the_drive_with_an_empty_home(tmp_path):
    drive = tmp_path / "drive"
    drive.mkdir()
    with mirror(imagenet_r_files(), drive) as server:
        fields = server.settings | {"backbone__name": "random:tiny", "backbone__image_size": 8, "train__epochs": 1}
        fields |= {"scenario__clients": 2, "scenario__phases": 2, "scenario__classes_per_task": 3}
        flags = [f"--config.{name.replace('__', '.')}={value}" for name, value in fields.items()]

        def runtime(name, die_in):
            (home := tmp_path / name).mkdir()
            kept = {key: value for key, value in os.environ.items() if key not in ("C2PROMPT_CACHE", "XDG_CACHE_HOME")}
            command = [
                sys.executable,
                "-c",
                ON_A_DRIVE,
                "--config=imagenet_r:linear",
                f"--workdir={drive / 'run'}",
                *flags,
            ]
            return subprocess.run(
                command, cwd=ROOT, env=kept | {"HOME": str(home), "DIE_IN": die_in}, capture_output=True, text=True
            )

        lost = runtime("first", "round-0003")
        assert lost.returncode == 9, lost.stderr
        assert Checkpoints(drive / "run/checkpoints").rounds()[0] == 3
        resumed = runtime("second", "")
        assert resumed.returncode == 0, resumed.stderr
        assert all(part in resumed.stdout for part in ("no locks", "round-0003 is damaged", "Resuming after 2"))
        assert len(server.requests) == len(set(server.requests)) == 3
    report = json.loads((drive / "run/results.json").read_text())
    assert [entry["loss"] for entry in c2.run(report["config"]).report["rounds"]] == [
        entry["loss"] for entry in report["rounds"]
    ]
    assert len([file for file in (drive / "cache").rglob("*") if file.is_file()]) < 12
