"""A user's images, already in memory."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.own.listing import Listing


@dataclass(frozen=True)
class Arrays:
    """Images and labels to give to `run` as `data`, in the place of `data.name` and `data.path`.

    Attributes:
        images: uint8, [N, H, W, 3] or grey [N, H, W], or a list of such images in any sizes.
        labels: [N], whole numbers or names.
        test_images, test_labels: The test set. Without one, `data.test_share` of the images is set aside.
        class_names: The name of each label 0, 1, ...
        groups: [N]. Images of one group, such as a patient, stay on one side of every split that is made.
        domains, test_domains: [N] names, for the `domains` scenario.
    """

    images: Any
    labels: ArrayLike
    test_images: Any = None
    test_labels: ArrayLike | None = None
    class_names: Sequence[str] | None = None
    groups: ArrayLike | None = None
    domains: ArrayLike | None = None
    test_domains: ArrayLike | None = None


def as_image_list(images: Any, what: str) -> list[np.ndarray | Image.Image]:
    if isinstance(images, str) or not isinstance(images, Iterable) or getattr(images, "ndim", 1) == 0:
        raise C2PromptError(f"{what} must be an array or a list of images, not a {type(images).__name__}.")
    listed = [image if isinstance(image, Image.Image) else np.asarray(image) for image in images]
    for image in (image for image in listed if isinstance(image, np.ndarray)):
        has_channels = image.ndim == 3 and image.shape[2] in (1, 3, 4)
        is_one_row = hasattr(images, "shape") and image.ndim == 2 and image.shape[1] == 3
        if image.dtype != np.uint8 or not (has_channels or image.ndim == 2) or is_one_row or not image.size:
            raise C2PromptError(
                f"{what} must be uint8 images, [N, H, W, 3] or grey [N, H, W], but one of them is {image.dtype} "
                f"{list(image.shape)}. Scale floats to 0-255, put channels last, and give one image as image[None]."
            )
    return listed


def read(arrays: Arrays) -> Listing:
    if (arrays.test_images is None) != (arrays.test_labels is None):
        raise C2PromptError("Give both test_images and test_labels, or neither.")
    train = as_image_list(arrays.images, "images")
    test = as_image_list([] if arrays.test_images is None else arrays.test_images, "test_images")
    labels = as_text(arrays.labels, "labels", len(train)) + as_text(arrays.test_labels, "test_labels", len(test))
    if not train:
        raise C2PromptError("images is empty.")
    class_names = None
    if arrays.class_names is not None:
        class_names = {str(label): str(name) for label, name in enumerate(arrays.class_names)}
        if not all(label.isdecimal() and int(label) < len(class_names) for label in labels):
            raise C2PromptError(
                f"With {len(class_names)} class_names, labels must be whole numbers below that, from 0."
            )
        labels = [str(int(label)) for label in labels]
    groups = None if arrays.groups is None else as_text(arrays.groups, "groups", len(train)) + [""] * len(test)
    domains = None
    if arrays.domains is not None:
        domains = as_text(arrays.domains, "domains", len(train)) + as_text(
            arrays.test_domains, "test_domains", len(test)
        )
    names = [f"image {row}" for row in range(len(labels))]
    splits = [Split.TRAIN] * len(train) + [Split.TEST] * len(test)
    return Listing("the arrays", names, train + test, labels, splits, groups, domains=domains, class_names=class_names)


def as_text(values: ArrayLike | None, what: str, count: int) -> list[str]:
    column = np.asarray([] if values is None else values)
    if column.shape not in ((count,), (count, 1)):
        raise C2PromptError(f"{what} must have one entry for each of the {count} images, but has shape {column.shape}.")
    if column.dtype.kind == "f":
        if not np.isfinite(column).all() or (column % 1).any():
            raise C2PromptError(f"{what} must be whole numbers or names, but has fractions or NaN.")
        column = column.astype(int)
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in column.ravel()]
