"""Images without labels, named on a command line."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from PIL import Image

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import RuntimeSettings
from c2prompt_jax.base.storage import cache_folder, local_path
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.decoding import HEIC_REMEDY, decode, is_heic, is_image, large_images_allowed
from c2prompt_jax.data.files import Files, is_archive, open_files


def find_images(paths: Iterable[str | os.PathLike[str]]) -> Files:
    """Each file, and the images in each folder or archive, by their paths as given."""
    found: Files = {}
    for given in paths:
        path = local_path(given, "An image or its folder")
        if not path.exists():
            raise C2PromptError(f"{given} does not exist.")
        if path.is_file() and not is_archive(path):
            found[os.fspath(given)] = path.read_bytes
            continue
        files = open_files(path, cache_folder(RuntimeSettings()))
        if not (names := sorted(filter(is_image, files), key=natural_key)):
            raise C2PromptError(f"{given} has no images." + f" {HEIC_REMEDY}" * any(map(is_heic, files)))
        found |= {str(Path(given) / name): files[name] for name in names}
    return found


def read_image(name: str, read: Callable[[], bytes]) -> Image.Image:
    try:
        with large_images_allowed():
            return decode(read())
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise C2PromptError(f"Cannot read {name}: {error}.") from error
