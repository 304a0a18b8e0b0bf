"""The layouts of CUB-200 and Tiny ImageNet, which keep splits or labels in text files of special formats."""

import posixpath
from collections import Counter

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.files import Files, reader_of
from c2prompt_jax.data.own.listing import Listing


def read_cub(files: Files) -> Listing | None:
    """CUB-200 and NABirds: images.txt gives each image an id, and the other files refer to images by id."""
    split_file = _find(files, "train_test_split.txt")
    root = split_file[: split_file.rfind("/") + 1] if split_file else ""
    if not (split_file and (index_file := _find(files, "images.txt", root))):
        return None
    paths, trains = _by_id(files, index_file), _by_id(files, split_file)
    if wrong := [key for key in paths if trains.get(key) not in ("0", "1")]:
        raise C2PromptError(f"{split_file} needs a 0 or 1 for the image with the id {wrong[0]}. Get it again.")
    names = [f"{root}{path}" if f"{root}{path}" in files else f"{root}images/{path}" for path in paths.values()]
    labels, class_names = [posixpath.basename(posixpath.dirname(name)) for name in names], None
    if label_file := _find(files, "image_class_labels.txt", root):
        by_id, class_file = _by_id(files, label_file), _find(files, "classes.txt", root)
        numbers = [by_id.get(key, "") for key in paths]
        words = _by_id(files, class_file) if class_file else {}
        class_names = _named({*numbers} - {""}, words)
        labels = numbers
    splits = [Split.TRAIN if trains[key] == "1" else Split.TEST for key in paths]
    images = [reader_of(files, name) for name in names]
    layout = "images.txt and train_test_split.txt"
    return Listing(layout, names, images, labels, splits, class_names=class_names, side_files=_texts(files, root))


def read_tiny_imagenet(files: Files) -> Listing | None:
    """train/<class>/images/, and val/images/ with val_annotations.txt. Its test/ has no labels."""
    annotations = _find(files, "val_annotations.txt")
    if not annotations or "/" not in annotations:
        return None
    validation = annotations[: annotations.rfind("/") + 1]
    root = validation[: validation.rfind("/", 0, -1) + 1]
    annotated = {name.lower(): rest.split()[0] for name, rest in _by_id(files, annotations).items()}
    rows = []
    for name in filter(is_image, files):
        top, *below = name.removeprefix(root).split("/")
        if name.startswith(root) and top.lower() == "train" and below[1:]:
            rows.append((name, below[0], Split.TRAIN))
        elif name.startswith(validation):
            rows.append((name, annotated.get(below[-1].lower(), ""), Split.VALIDATION))
        elif name.startswith(root) and top.lower() == "test":
            rows.append((name, "", Split.TEST))
    if not any(split == Split.TRAIN for *_, split in rows):
        return None
    names, labels, splits = map(list, zip(*rows, strict=True))
    word_file = _find(files, "words.txt", root)
    words = {key: text.partition(",")[0] for key, text in _by_id(files, word_file).items()} if word_file else {}
    return Listing(
        "train/ and val_annotations.txt",
        names,
        [files[name] for name in names],
        labels,
        splits,
        class_names=_named(set(labels) - {""}, words),
        labels_are_cells=False,
        side_files=_texts(files, root),
    )


def _find(files: Files, file: str, folder: str | None = None) -> str | None:
    """The shortest path of a file named `file`, in any letter case. With `folder`, the file must be directly in it."""
    found = [name for name in files if name[-len(file) :].lower() == file and name[: -len(file)][-1:] in ("", "/")]
    return min((name for name in found if folder in (None, name[: -len(file)])), key=len, default=None)


def _by_id(files: Files, name: str) -> dict[str, str]:
    """Reads lines of an id, white space and a value, as a dict from id to value."""
    entries: dict[str, str] = {}
    for number, line in enumerate(files[name]().decode("utf-8-sig", "replace").splitlines(), 1):
        if len(parts := line.strip().split(maxsplit=1)) == 1:
            raise C2PromptError(f"Line {number} of {name} has nothing after its id. Get the file again.")
        entries.update([(parts[0], parts[1])] if parts else [])
    if not entries:
        raise C2PromptError(f"{name} is empty. Get it again.")
    return entries


def _named(ids: set[str], words: dict[str, str]) -> dict[str, str]:
    """Each class's name, by id. Classes that share a name get their ids appended."""
    names = {key: words.get(key, key) for key in sorted(ids, key=natural_key)}
    uses = Counter(name.casefold() for name in names.values())
    return {key: name if uses[name.casefold()] == 1 else f"{name} ({key})" for key, name in names.items()}


def _texts(files: Files, root: str) -> tuple[str, ...]:
    return tuple(name for name in files if name.startswith(root) and name.endswith(".txt"))
