"""Ctrl-C during work that should not stop halfway."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferring_interrupt() -> Iterator[None]:
    """A Ctrl-C inside the block takes effect when the block ends. A second one takes effect at once."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield  # Python would not interrupt this block anyway.
        return
    deferred = False

    def defer(*_: object) -> None:
        nonlocal deferred
        deferred = True
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if deferred:
            signal.raise_signal(signal.SIGINT)
