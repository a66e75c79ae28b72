"""The one door to the recorder's state: it takes the lock, and keeps the recorder's own faults from the app."""

import logging
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
log = logging.getLogger("tracekit")


class Guard:
    """Calls a function under the lock. The result is None if it failed, or once the guard is closed."""

    def __init__(self) -> None:
        self.closed = False
        self._lock = threading.RLock()
        self._has_warned = False

    def __call__(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T | None:
        with self._lock:
            try:
                return None if self.closed else function(*arguments, **keywords)
            except _CallbackError as carrier:
                error = carrier.args[0]
            except Exception as fault:
                log.debug("The recorder failed.", exc_info=True)
                if not self._has_warned:
                    self._has_warned = True
                    log.warning("The recorder failed (%s). Training goes on; the trace may have gaps.", repr(fault))
                return None
        raise error


class _CallbackError(Exception):
    pass


def passing_errors(callback: Callable[[Any], T]) -> Callable[[Any], T]:
    """Wrap `callback`, whose exceptions are the caller's own, so that they get past the guard."""

    def call(value: Any) -> T:
        try:
            return callback(value)
        except Exception as error:
            raise _CallbackError(error) from None

    return call
