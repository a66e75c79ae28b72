"""The one door to the recorder's state: it takes the lock, and keeps the recorder's own faults from the app."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from tracekit_flower.recorder.server.notes import Notes, logger

T = TypeVar("T")


class _CallbackError(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error


def passing_errors(callback: Callable[[Any], T]) -> Callable[[Any], T]:
    """`callback`, whose exceptions are the caller's own and so get past the guard."""

    def call(value: Any) -> T:
        try:
            return callback(value)
        except Exception as error:
            raise _CallbackError(error) from None

    return call


class Guard:
    """Calls a function under the lock. The result is None if it failed, or once the guard is closed."""

    def __init__(self, notes: Notes) -> None:
        self.notes, self.lock, self.closed = notes, threading.RLock(), False

    def __call__(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T | None:
        with self.lock:
            try:
                return None if self.closed else function(*arguments, **keywords)
            except _CallbackError as carrier:
                error = carrier.error
            except Exception as fault:
                logger.debug("The recorder failed.", exc_info=True)
                self.notes.warn("fault", f"The recorder failed ({fault!r}). Training goes on; the trace may have gaps.")
                return None
        raise error
