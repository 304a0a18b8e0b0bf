"""Writes a stand-in for imagenet-r.tar: a generated JPEG file under each name of the real lists.

python benchmarks/imagenet_r_archive.py FOLDER_OF_THE_LISTS NEW_FOLDER
"""

import argparse
import io
import shutil
import tarfile
from pathlib import Path

import numpy as np
import yaml
from PIL import Image

from c2prompt_jax.data.benchmarks.imagenet_r import LISTS


def picture(random: np.random.Generator, label: int) -> bytes:
    """Smooth noise about a colour that belongs to the class, from 200 to 640 pixels on each side."""
    colour = np.random.default_rng(label).uniform(60, 195, 3)
    coarse = Image.fromarray((colour + random.uniform(-60, 60, (12, 12, 3))).astype(np.uint8))
    coarse.resize(tuple(random.integers(200, 641, 2).tolist())).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("lists", type=Path)
    parser.add_argument("output", type=Path)
    flags, random = parser.parse_args(), np.random.default_rng(0)
    flags.output.mkdir(parents=True)
    with tarfile.open(flags.output / "imagenet-r.tar", "w") as archive:
        for remote in LISTS:
            shutil.copyfile(flags.lists / remote.name, flags.output / remote.name)
            listed = yaml.load((flags.lists / remote.name).read_bytes(), yaml.CSafeLoader)
            for name, label in zip(listed["data"], listed["targets"], strict=True):
                member, content = tarfile.TarInfo(name.removeprefix("data/")), picture(random, label)
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
