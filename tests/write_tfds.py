"""Has the real TFDS prepare small datasets in the folder given. It runs apart, as it loads TensorFlow."""

import io
import sys
from pathlib import Path
from unittest import mock

import tensorflow_datasets as tfds
from PIL import Image

from tests.data.test_benchmarks import cifar_binary
from tests.pictures import encoded, picture, prepared, write_files

DOMAINNET_NAMES = [
    f"sketch/{name}/{index}.jpg {label}"
    for label, name in enumerate(["aircraft_carrier", "airplane"])
    for index in range(9)
]
IMAGENET_R_NAMES = [f"{key}/art_{index}.jpg" for key in ("n02165456", "n01443537") for index in range(9)]


def garment(split, label, index):
    """A palette PNG, which TFDS misreads without TensorFlow."""
    grey = picture(label, index + 20 * (split == "test"))
    image = Image.fromarray(255 - grey).convert("P")
    image.putpalette([255 - level for level in range(256) for _ in range(3)])
    return encoded(image)


class Garments(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "photo": tfds.features.Image(),
            "kind": tfds.features.ClassLabel(names=["a", "b", "c"]),
            "id": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {split: self._generate_examples(split) for split in ("train", "test")}

    def _generate_examples(self, split):
        for row in range(24):
            yield (
                row,
                {"photo": io.BytesIO(garment(split, row % 3, row // 3)), "kind": row % 3, "id": f"{split}_{row:02}"},
            )


def main(root):
    for file_format in ("array_record", "parquet", "tfrecord"):
        builder = Garments(data_dir=root / file_format, file_format=file_format)
        builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))

    names = [f"imagenet-r/{name}" for name in IMAGENET_R_NAMES] + [line.split()[0] for line in DOMAINNET_NAMES]
    files = {
        name: encoded(Image.fromarray(picture(row // 9, row)).convert("RGB"), "JPEG") for row, name in enumerate(names)
    }
    lists = {
        "sketch_train.txt": "\n".join(DOMAINNET_NAMES[::2]).encode(),
        "sketch_test.txt": "\n".join(DOMAINNET_NAMES[1::2]).encode(),
    }
    coarse = {"cifar-100-binary/coarse_label_names.txt": "\n".join(f"group_{label}" for label in range(20)).encode()}
    source = write_files(root / "source", cifar_binary() | coarse | files | lists)
    for split, listed in ("train", IMAGENET_R_NAMES[::2]), ("test", IMAGENET_R_NAMES[1::2]):
        paths, labels = [f"data/imagenet-r/{name}" for name in listed], [int(name[2] == "1") for name in listed]
        text = f"data: {paths}\ntargets: {labels}\n"
        write_files(root, {f"imagenet-r_{split}.yaml": text.encode()})

    manager = tfds.download.DownloadManager
    with (
        mock.patch.object(manager, "download_and_extract", return_value=source),
        mock.patch.object(
            manager, "download", return_value={split: source / f"sketch_{split}.txt" for split in ("train", "test")}
        ),
        mock.patch("c2prompt_jax.runner.preparation.check_plan"),
    ):
        for name in ("cifar100", "imagenet_r", "domainnet"):
            prepared(root / "benchmarks", f"tfds:{name}", data__domains="sketch")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
