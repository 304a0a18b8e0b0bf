"""A list without a header: lines of a path and a label, or of a path whose folder is the class."""

import re
from dataclasses import replace

from c2prompt_jax.base.errors import C2PromptError
from c2prompt_jax.base.messages import some
from c2prompt_jax.base.text import natural_key
from c2prompt_jax.data.catalogue import Split
from c2prompt_jax.data.decoding import is_image
from c2prompt_jax.data.own.listing import Listing

_SEPARATORS = re.compile(r"[\s,;|]+")


def read(text: str, source: str, split: Split) -> Listing | None:
    """The list as a `Listing`, with paths but no images yet, or None if the first line names no image."""
    lines = {
        number: line.strip(" \t,;|").replace("\\", "/")
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip(" \t,;|") and not line.startswith("#")
    }
    rows = {number: _parse(line) for number, line in lines.items()}
    first_path, first_label = next(iter(rows.values()), ("", None))
    if not (is_image(first_path) or "/" in first_path or (first_label or "").replace(" ", "").isdecimal()):
        return None
    for number, (_, label) in rows.items():
        if (label is None) != (first_label is None) or re.fullmatch(r"[-\d.]+([\s,;|]+[-\d.]+)+", label or ""):
            wanted = "only a path" if first_label is None else "a path and one label"
            raise C2PromptError(f"Line {number} of {source} is {lines[number]!r}, but the list needs {wanted} on each.")
    names = [path for path, _ in rows.values()]
    labels, doubts = [label or "" for _, label in rows.values()], []
    if not first_label:
        labels = _class_folders(names)
        if len({name.rpartition("/")[0] for name in names}) > len(set(labels)):
            doubts.append(
                f"The classes of {source} are its paths' innermost folders ({some(sorted(set(labels)))}), although the "
                "folders above them differ too. For other classes, write lines of `path label`."
            )
    if split not in (Split.TEST, Split.VALIDATION) and len(set(labels)) < 2 and not first_label:
        raise C2PromptError(f"{source} has neither labels nor paths in class folders. Write lines of `path label`.")
    return Listing(
        source, names, [], labels, [split] * len(names), labels_are_cells=first_label is not None, doubts=doubts
    )


def with_folder_names(listing: Listing) -> Listing:
    """Names numbered classes after their folders, if numbers and folders match one to one."""
    pairs = {pair for pair in zip(listing.labels, _class_folders(listing.names), strict=True) if pair[0]}
    names = dict(sorted(pairs, key=lambda pair: natural_key(pair[0])))
    is_one_to_one = len(pairs) == len(names) == len(set(names.values()) - {""})
    return replace(listing, class_names=names) if is_one_to_one and all(map(str.isdecimal, names)) else listing


def _parse(line: str) -> tuple[str, str | None]:
    """A line's path and label. The path ends at its extension, or else at the last separator, if no folder follows."""
    if is_image(line.strip('"')):
        return line.strip('"'), None
    gaps = list(_SEPARATORS.finditer(line))
    ends = [gap for gap in gaps if is_image(line[: gap.start()].strip('"'))]
    # Several numbers after the path all become the label, so that `read` can refuse the line.
    ends += [gap for gap in gaps[:1] if re.fullmatch(r"[-\d.\s]+", line[gap.end() :])]
    ends += [gap for gap in gaps[-1:] if "/" not in line[gap.end() :]]
    return (line[: ends[0].start()].strip('"'), line[ends[0].end() :].strip('"')) if ends else (line, None)


def _class_folders(paths: list[str]) -> list[str]:
    """Each path's folder at the innermost level where the paths differ, or empty text if all share one folder."""
    folders = [path.split("/")[:-1] for path in paths]
    for level in range(1, min(map(len, folders)) + 1):
        if len({parts[-level] for parts in folders}) > 1:
            return [parts[-level] for parts in folders]
    return [""] * len(paths)
