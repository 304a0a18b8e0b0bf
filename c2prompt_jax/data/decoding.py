"""From bytes or arrays to upright RGB, and from there to the two forms in which images are stored."""

import hashlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import numpy as np
from PIL import Image, ImageOps

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.settings import DataSettings

MAX_PIXELS = 250_000_000  # Above a 200-megapixel camera.
HEIC_REMEDY = "HEIC images need an extra: pip install pillow-heif, or '.[heic]' in the c2prompt_jax checkout."
# EPS runs Ghostscript, and IPTC may hold it. The others are films, or need code that Pillow does not have.
_NOT_READ = ("EPS", "IPTC", "WMF", "MPEG", "FLI", "BUFR", "GRIB", "HDF5")

PixelRange = tuple[float, float] | None  # The values that are black and white.


@cache
def _formats() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Pillow's names for the formats that we read, and their extensions."""
    if find_spec("pillow_heif"):
        import_module("pillow_heif").register_heif_opener()
    extensions = Image.registered_extensions()
    formats = tuple(name for name in dict.fromkeys(["JPEG", "PNG", *Image.ID]) if name not in _NOT_READ)
    return formats, (".mpo", *(extension for extension, name in extensions.items() if name in formats))


def is_image(name: str) -> bool:
    return name.lower().endswith(_formats()[1])


def is_heic(name: str) -> bool:
    return name.lower().endswith((".heic", ".heif"))


@contextmanager
def large_images_allowed() -> Iterator[None]:
    """Raises Pillow's global limit on an image's size to `MAX_PIXELS`, for the length of the block."""
    previous, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, MAX_PIXELS
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="PIL")
            yield
    finally:
        Image.MAX_IMAGE_PIXELS = previous


def decode(content: bytes) -> Image.Image:
    """Decodes a file's image, turned upright and with its pixel values unchanged.

    Raises a ValueError or whatever Pillow raises, with the reason, if the file is no usable image.
    """
    if not content:
        raise ValueError("the file is empty")
    try:
        image = Image.open(io.BytesIO(content), formats=_formats()[0])
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
    except Image.UnidentifiedImageError:
        is_heif = content[4:12] in (b"ftypheic", b"ftypheix", b"ftypmif1")
        raise ValueError(HEIC_REMEDY if is_heif else "it is in no image format that is read") from None
    except Image.DecompressionBombError:
        raise ValueError(f"it has more than the limit of {MAX_PIXELS // 10**6} megapixels") from None
    ImageOps.exif_transpose(image, in_place=True)
    return image


def to_rgb(given: np.ndarray | Image.Image, pixel_range: PixelRange = None) -> Image.Image:
    if isinstance(given, np.ndarray):
        given = Image.fromarray(given[..., 0] if given.shape[2:] == (1,) else given)
    image = given
    if pixel_range:
        black, white = pixel_range
        values = np.asarray(image if image.mode[0] in "IF" else to_rgb(image), np.float32)
        image = Image.fromarray(
            np.nan_to_num((values - black) * 255 / (white - black)).clip(0, 255).round().astype(np.uint8)
        )
    if image.mode == "F":
        raise C2PromptError(
            "floating-point pixels have no known range, so give their black and white as data.pixel_range"
        )
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def pixel_digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()


@dataclass(frozen=True)
class Centre:
    """The fixed view, for testing and for training without crops: resize, then take the centre square."""

    size: int
    resized: int
    stretch: bool
    interpolation: str

    @classmethod
    def of(cls, settings: DataSettings, size: int) -> "Centre":
        return cls(size, round(size / settings.centre_share), settings.resize == "stretch", settings.interpolation)

    @property
    def key(self) -> str:
        return (
            f"centre-{self.size}-of-{self.resized}-{'stretch' if self.stretch else 'short-side'}-{self.interpolation}"
        )

    def __call__(self, image: Image.Image) -> np.ndarray:
        resized = [self.resized if self.stretch else self.resized * side // min(image.size) for side in image.size]
        corner = [round((side - self.size) / 2) for side in resized]
        # Resampling only the square keeps a long thin image from growing huge on the way.
        edges = zip([*corner, *(edge + self.size for edge in corner)], image.size * 2, resized * 2, strict=True)
        left, top, right, bottom = (edge * side / resized_side for edge, side, resized_side in edges)
        resampling = Image.Resampling[self.interpolation.upper()]
        return np.asarray(image.resize((self.size, self.size), resampling, (left, top, right, bottom)))

    def for_cache(self, image: Image.Image) -> np.ndarray:
        """The pixels to cache. Small images are not enlarged, or CIFAR-100 at 224 px would take 9 GB."""
        return np.asarray(image) if image.width * image.height < self.size**2 else self(image)

    def from_cache(self, pixels: np.ndarray) -> np.ndarray:
        return pixels if pixels.shape[:2] == (self.size, self.size) else self(Image.fromarray(pixels))


@dataclass(frozen=True)
class CropSource:
    """The whole image, with each side reduced to at most `limit`, for random crops to be taken from."""

    limit: int

    @property
    def key(self) -> str:
        return f"whole-{self.limit}"

    def __call__(self, image: Image.Image) -> np.ndarray:
        return np.asarray(
            image.resize((min(image.width, self.limit), min(image.height, self.limit)), Image.Resampling.BICUBIC)
        )

    def for_cache(self, image: Image.Image) -> np.ndarray:
        return self(image)

    def from_cache(self, pixels: np.ndarray) -> np.ndarray:
        return pixels


Form = Centre | CropSource
