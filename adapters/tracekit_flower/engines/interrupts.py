"""Ctrl-C for a server's other threads, which Flower's legacy layer waits for before it stops."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def on_interrupt(stop: Callable[[BaseException], None]) -> Iterator[None]:
    """When Ctrl-C interrupts the main thread, also call `stop` with an exception for the others."""
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        try:
            before(number, frame)
        except KeyboardInterrupt:
            stop(KeyboardInterrupt())
            raise

    def report(lost: Any) -> None:
        # Python drops an interrupt that falls into a finalizer, and prints it. `stop` ends the run all the same.
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            report_before(lost)

    report_before, sys.unraisablehook = sys.unraisablehook, report
    signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        sys.unraisablehook = report_before
