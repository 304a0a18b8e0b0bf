"""A sweep as people type it: lists in flags, and YAML files."""

import os
import re
from pathlib import Path
from typing import Any

import yaml

from c2prompt_jax.base.errors import C2PromptError, unknown
from c2prompt_jax.config import flatten
from c2prompt_jax.study.method_files import names_a_file, split_reference
from c2prompt_jax.study.sweeps import Grid

_KEYS = ("config", "methods", "seeds", "vary", "fields")
_MOST_SEEDS = 10_000
# A path may have spaces, so it reaches back to the last comma. Plain names are also separated by spaces.
_METHOD = re.compile(r"[^\s,;][^,;]*?\.py(?:\s*:\s*[\w-]*|(?=\s*(?:[,;]|$)))|[^\s,;]+", re.IGNORECASE)


def split_values(given: str | list[Any]) -> list[Any]:
    """`1,2` has two values, and so has `(4,5),(6,7)`."""
    if not isinstance(given, str):
        return list(given)
    return [item.strip() for item in re.findall(r"(?:[(\[][^)\]]*[)\]]|[^,;])+", given) if item.strip()]


def method_names(given: str | list[Any], folder: Path = Path()) -> list[str]:
    """Names in their usual spelling, and each `FILE.py:METHOD` as typed. A file is looked for in `folder` first."""
    names = []
    for item in [given] if isinstance(given, str) else given:
        # YAML reads `file.py: method`, with a space, as a mapping.
        text = ",".join(f"{key}:{value}" for key, value in item.items()) if isinstance(item, dict) else str(item)
        is_one_file = any(os.path.isfile(start / split_reference(text)[0]) for start in (folder, Path()))  # noqa: PTH113
        for name in [text] if is_one_file else _METHOD.findall(text):
            names.append(_found_in(folder, name) if names_a_file(name) else name.lower().replace("-", "_"))
    return names


def _found_in(folder: Path, reference: str) -> str:
    path, method = split_reference(reference)
    return f"{folder / path}:{method or ''}" if folder != Path() and (folder / path).is_file() else reference.strip()


def seed_values(given: str | list[str]) -> list[int]:
    """`0,1,5` or `0-2`, which includes both ends."""
    seeds: list[int] = []
    for item in re.findall(r"[^\s,]+", re.sub(r"\s*-\s*", "-", ",".join(map(str, split_values(given))))):
        match = re.fullmatch(r"([0-9]{1,10})(?:-([0-9]{1,10}))?", item)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else ()
        if not 0 < len(span) <= _MOST_SEEDS:
            raise C2PromptError(f"Seeds are whole numbers, as in 0,1,5, or a range such as 0-2, but one is {item!r}.")
        seeds += span
    return seeds


class _TextLoader(yaml.BaseLoader):
    """Leaves every value as text, for its field's type to read, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [str(key.value).strip().lower() for key, _ in node.value]
        for index, key in enumerate(keys):
            if key in keys[:index]:
                raise yaml.MarkedYAMLError(None, None, f"{key} is given twice", node.value[index][0].start_mark)
        return dict(zip(keys, super().construct_mapping(node, deep).values(), strict=True))


def read_grids(file: Path) -> list[Grid]:
    """The file holds one grid, or a list of them. Config and method files are looked for beside it first."""
    try:
        documents = [found for found in yaml.load_all(file.read_bytes(), _TextLoader) if found]
    except OSError as error:
        raise C2PromptError(f"Cannot read the sweep file {file}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where, problem = f"line {mark.line + 1} of " if mark else "", getattr(error, "problem", "it is not UTF-8 text")
        raise C2PromptError(f"Cannot read {where}{file} as YAML: {problem}.") from error
    entries = [entry for document in documents for entry in (document if isinstance(document, list) else [document])]
    return [_grid(entry, file) for entry in entries or [None]]


def _grid(entry: Any, file: Path) -> Grid:
    if not isinstance(entry, dict) or not isinstance(entry.get("config"), str):
        raise C2PromptError(f"{file} needs `config: NAME` in each sweep. The other keys are {', '.join(_KEYS[1:])}.")
    for key in entry.keys() - set(_KEYS):
        raise unknown(f"key in {file}:", key, _KEYS)
    vary, fields = (_dotted(entry.get(key) or {}, key, file) for key in ("vary", "fields"))
    beside = file.parent / entry["config"]
    return Grid(
        beside if beside.is_file() else entry["config"],
        method_names(entry["methods"], file.parent) if entry.get("methods") else None,
        seed_values(entry["seeds"]) if entry.get("seeds") else None,
        {name: split_values(values) for name, values in vary.items()},
        fields,
    )


def _dotted(section: Any, key: str, file: Path) -> dict[str, Any]:
    if not isinstance(section, dict):
        raise C2PromptError(f"`{key}` in {file} must have a line for each field, as in `train.epochs: 2`.")
    return flatten(section)
