"""What the cache holds, for `c2prompt data`."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rich import box
from rich.table import Table

from c2prompt_jax.backends.vmap import features
from c2prompt_jax.base.messages import amount, say
from c2prompt_jax.base.packs import count_records
from c2prompt_jax.data import store

_OTHERS = {
    "downloads": "downloads",
    "archives": "decompressed archives",
    "compiled": "compiled programs",
    "images-v1": "images that only an earlier release reads",
}


def show_cache(cache: Path) -> None:
    rows = [(folder, content, _size(folder)) for folder, content in _folders(cache)]
    if not rows:
        say(f"The cache, {cache}, is empty.")
        return
    say(f"The cache, {cache}, holds {amount(sum(size for *_, size in rows))}:")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column("Folder", overflow="fold")
    table.add_column("Content", overflow="fold")
    table.add_column("Size", justify="right", no_wrap=True)
    for folder, content, size in rows:
        table.add_row(folder.relative_to(cache).as_posix(), content, amount(size))
    say(table)
    say("To free space, delete any of these folders while nothing runs. What a run needs is then made again.")


def _folders(cache: Path) -> Iterator[tuple[Path, str]]:
    for folder in sorted(cache.glob(f"{features.FOLDER}/*/")):
        title = folder / features.TITLE_FILE
        made_by = f" of {title.read_text('utf-8', 'replace')}" if title.exists() else ""
        yield folder, f"{count_records(folder):,} features{made_by}"
    for folder in sorted(cache.glob(f"{store.FOLDER}/*/")):
        yield folder, f"{count_records(folder):,} decoded images"
    yield from ((cache / name, content) for name, content in _OTHERS.items() if (cache / name).is_dir())


def _size(folder: Path) -> int:
    total = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A running job renames its partial files.
            total += file.stat().st_size if file.is_file() else 0
    return total
