"""The terminal or notebook cell that a run talks to: notes, and progress with the time left."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from c2prompt_jax.base.text import readable

_SECONDS_BETWEEN_LINES = 30
_logger = logging.getLogger("c2prompt_jax")


@dataclass
class Audience:
    console: Console
    notes: list[str] = field(default_factory=list)
    in_cell: bool = False
    status: str = ""
    logs: bool = True

    def show_status(self, line: str) -> None:
        """A notebook's last line, which the next one replaces."""
        if line != self.status:
            print(f"\r{line:<{len(self.status)}}\r", end="", file=self.console.file, flush=True)
        self.status = line


_audience: ContextVar[Audience | None] = ContextVar("audience", default=None)


@contextmanager
def audience(quiet: bool = False, to_stderr: bool = False) -> Iterator[Audience]:
    """Shows what is said inside the block, unless `quiet`. Names are users' text, so nothing is read as markup."""
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    # Rich would give a notebook a separate HTML block for each line, and needs widgets for its bar.
    in_cell = Console().is_jupyter
    console = Console(
        quiet=quiet,
        stderr=to_stderr,
        force_jupyter=False,
        force_terminal=False if in_cell else None,
        width=100 if in_cell else None,
        **plain,
    )
    listening = Audience(console, in_cell=in_cell and not quiet)
    token = _audience.set(listening)
    try:
        yield listening
    finally:
        _audience.reset(token)


@contextmanager
def withholding() -> Iterator[None]:
    """What is said inside the block is not shown, logged or kept."""
    with audience(quiet=True) as listening:
        listening.logs = False
        yield


@contextmanager
def library_logs_from(level: int, library: str = "absl") -> Iterator[None]:
    """Inside the block, a library's records below `level` are dropped. Orbax and `dp-accounting` log through Abseil."""
    logger = logging.getLogger(library)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)


def say(message: RenderableType) -> None:
    if listening := _audience.get():
        listening.show_status("")
        listening.console.print(message, soft_wrap=isinstance(message, str))


def note(message: str) -> None:
    """Something that the user should know about their run. It is shown, logged and kept with the results."""
    message = readable(message)
    if not (listening := _audience.get()) or listening.logs:
        _logger.info(message)
    if listening and message not in listening.notes:
        listening.notes.append(message)
        say(f"Note: {message}")


def notes_so_far() -> list[str]:
    return list(listening.notes) if (listening := _audience.get()) else []


def keep_only_notes(notes: list[str]) -> None:
    """Drops all other notes from the results, since they come from an attempt that was given up."""
    if listening := _audience.get():
        listening.notes[:] = notes


def some(names: Iterable[object], limit: int = 5) -> str:
    """The first few names, and how many more there are."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:limit]) + (f" and {len(listed) - limit} more" if len(listed) > limit else "")


def amount(size: float) -> str:
    """A number of bytes."""
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress(label: str, total: float, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, label=None)`, which moves a bar or, away from a terminal, now and then prints a line."""
    listening = _audience.get()
    console = listening.console if listening else Console(quiet=True)
    live = console.is_terminal and not console.quiet
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, TextColumn("{task.fields[left]}"), console=console, transient=True)
    task = bar.add_task(label, total=total, completed=done, left="")
    last_line, first_advance = time.monotonic(), None

    def update(completed: float, doing: str | None = None) -> None:
        nonlocal last_line, first_advance
        now, left = time.monotonic(), ""
        if first_advance is None and completed > done:
            first_advance = now, completed  # The pace is measured from here, since what came before was compilation.
        elif first_advance and completed > first_advance[1]:
            left = f"{duration((now - first_advance[0]) * (total - completed) / (completed - first_advance[1]))} left"
        bar.update(task, completed=completed, description=doing or label, left=left)
        if listening and listening.in_cell:
            filled = "█" * round(20 * completed / total)
            listening.show_status(f"{filled:░<20} {completed / total:4.0%} {doing or label} {left}")
        elif not live and now - last_line > _SECONDS_BETWEEN_LINES:
            last_line = now
            say(f"{doing or label} ({completed / total:.0%} of all{', ' if left else ''}{left})")

    if live:
        bar.start()
    try:
        yield update
    finally:
        if live:
            bar.stop()
        if listening:
            listening.show_status("")
