"""Logging across processes: our notes reach the caller, and Flower's running commentary does not."""

import logging
import logging.handlers
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

Note = tuple[int, str]
log = logging.getLogger("tracekit")


def flower_log_level() -> int:
    """Flower logs errors only, unless our own logger is set to DEBUG."""
    return logging.INFO if log.level == logging.DEBUG else logging.ERROR


@contextmanager
def quiet_flower(level: int) -> Iterator[None]:
    flower = logging.getLogger("flwr")
    before = flower.level
    flower.setLevel(level)
    try:
        yield
    finally:
        flower.setLevel(before)


class _Forwarder(logging.handlers.QueueHandler):
    """Its base class makes each record fit to be pickled."""

    def __init__(self, send: Callable[[logging.LogRecord], object]) -> None:
        logging.Handler.__init__(self)
        self.send = send

    def enqueue(self, record: logging.LogRecord) -> None:
        self.send(record)


@contextmanager
def forwarded(send: Callable[[logging.LogRecord], object], level: int) -> Iterator[None]:
    """Hand this process's notes to `send` instead of showing them."""
    handlers, before, propagate = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_Forwarder(send)], False
    log.setLevel(level)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(before)


def collected(said: list[Note]) -> AbstractContextManager[None]:
    return forwarded(lambda record: said.append((record.levelno, record.getMessage())), logging.INFO)


class Echo:
    """Logs the clients' notes here, once each, however many processes made the same remark."""

    def __init__(self) -> None:
        self._said: set[Note] = set()
        self._lock = threading.Lock()

    def __call__(self, said: Iterable[Note]) -> None:
        for level, text in said:
            with self._lock:
                if (level, text) not in self._said:
                    self._said.add((level, text))
                    log.log(level, "%s", text)
