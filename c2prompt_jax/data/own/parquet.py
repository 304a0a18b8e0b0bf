"""Parquet files that hold the images themselves, as the Hugging Face Hub stores datasets."""

import json
import posixpath
import threading
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from c2prompt_jax.base.errors import C2PromptError, first_line
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.settings import DataSettings
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.own.columns import Table, listing_of, stated_columns, unclear
from c2prompt_jax.data.own.listing import Listing, joined
from c2prompt_jax.data.own.table import cell_of
from c2prompt_jax.data.splits import split_named, without_split


def read(folder: Path, names: list[str], settings: DataSettings, by_domain: bool) -> Listing:
    """Reads the files `names` in `folder`. A file's split comes from its name or its folder's."""
    if len(subsets := sorted({without_split(posixpath.dirname(name)) for name in names})) > 1:
        raise C2PromptError(f"{folder} has several sets of Parquet files ({some(subsets)}). Give one as data.path.")
    splits = {name: split_named(" ".join(reversed(name.split("/")[-2:]))) for name in names}
    if Split.TRAIN in splits.values():
        chosen = {name: split for name, split in splits.items() if split is not None}
    else:
        chosen = dict.fromkeys(names, Split.UNDECIDED)
    rows = _RowReader()
    listings = [_read_file(folder / name, name, split, settings, by_domain, rows) for name, split in chosen.items()]
    whole = joined(listings, "Parquet files")
    if (words := whole.class_names) is None:
        return whole
    if any(each.class_names != words for each in listings if any(each.labels)):
        raise C2PromptError(f"The Parquet files in {folder} name their classes differently. Get them again.")
    present = set(whole.labels)
    return replace(whole, class_names={label: word for label, word in words.items() if label in present})


def _read_file(
    path: Path, name: str, split: Split, settings: DataSettings, by_domain: bool, rows: "_RowReader"
) -> Listing:
    import pyarrow as pa
    from pyarrow.parquet import ParquetFile

    stated = stated_columns(settings)
    try:
        with ParquetFile(path) as file:
            schema = file.schema_arrow
            features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
            pictures = [each.name for each in schema if _holds_images(each.type)]
            cells = file.read([each.name for each in schema if each.name not in pictures and not each.type.num_fields])
            places = [
                (group, row)
                for group in range(file.num_row_groups)
                for row in range(file.metadata.row_group(group).num_rows)
            ]
    except (OSError, ValueError, pa.ArrowException) as error:
        raise C2PromptError(
            f"Cannot read {path} ({first_line(error)}). Get it again. A clone of the Hub needs `git lfs pull`."
        ) from error
    pictures = [each for each in pictures if each == stated.get("path", each)]
    if len(pictures) != 1:
        raise unclear(name, schema.names, f"needs one column of encoded images, but has {len(pictures)}")

    columns = {each: [cell_of(value) for value in cells[each].to_pylist()] for each in cells.column_names}
    words = {each: features[each]["names"] for each in columns if "names" in features.get(each, ())}
    label = stated.get("label") or ("label" if "label" in columns else next(iter(words)) if len(words) == 1 else None)
    columns[pictures[0]] = [f"{name}, row {row}" for row in range(len(places))]
    roles = stated | {"path": pictures[0]} | ({"label": label} if label else {})
    settings = replace(settings, columns=tuple(f"{role}={column}" for role, column in roles.items()))
    listing = listing_of(Table(name, columns, range(1, len(places) + 1)), settings, split, by_domain)
    class_names = {str(index): word for index, word in enumerate(words[label])} if label in words else None
    # The Hub marks an image without a label as -1.
    marks = ("-1", "NA") if class_names or set(listing.labels) == {"-1"} else ()
    labels = ["" if each in marks else each for each in listing.labels]
    if class_names and (unnamed := set(labels) - {"", *class_names}):
        raise C2PromptError(f"{path} has the label {min(unnamed)}, but names only {len(class_names)} classes.")
    images = [partial(rows.image, path, pictures[0], *place) for place in places]
    return replace(listing, images=images, labels=labels, class_names=class_names, side_files=(name,))


def _holds_images(kind: Any) -> bool:
    import pyarrow as pa

    is_binary = pa.types.is_binary(kind) or pa.types.is_large_binary(kind)
    return bool(is_binary or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0))


class _RowReader:
    """Reads images by row, and caches the last few row groups, since Parquet reads a whole group at a time.

    The Hub's groups have 100 rows, and the image store decodes up to 1,024 consecutive rows at once.
    """

    def __init__(self) -> None:
        self._lock, self._group = threading.Lock(), lru_cache(maxsize=12)(self._read_group)

    def image(self, path: Path, column: str, group: int, row: int) -> bytes:
        with self._lock:
            value = self._group(path, column, group)[row].as_py()
        if (content := value["bytes"] if isinstance(value, dict) else value) is None:
            raise OSError("the row holds no image, or only its path")
        return bytes(content)

    @staticmethod
    def _read_group(path: Path, column: str, group: int) -> Any:
        from pyarrow.parquet import ParquetFile

        with ParquetFile(path) as file:
            return file.read_row_group(group, [column])[column]
