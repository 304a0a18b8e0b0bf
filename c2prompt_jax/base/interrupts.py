"""Ctrl-C: put off during work that should not stop halfway, and sent again where Python would drop it."""

import _thread
import signal
import sys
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


@contextmanager
def resending_lost_interrupts() -> Iterator[None]:
    """Python drops a Ctrl-C that lands in a finaliser or in JAX's garbage-collection callback. This sends it again."""
    previous = sys.unraisablehook

    def hook(dropped: "sys.UnraisableHookArgs") -> None:
        if dropped.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()
        elif str(dropped.exc_value) != "Event loop is closed":  # Orbax's leftover tasks raise this after a failure.
            previous(dropped)

    sys.unraisablehook = hook
    try:
        yield
    finally:
        sys.unraisablehook = previous
