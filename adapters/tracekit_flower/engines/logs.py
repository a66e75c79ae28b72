"""Logging across processes: our notes reach the caller, and Flower's running commentary does not."""

import logging
import logging.handlers
import threading
from collections.abc import Callable, Iterator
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


def collected(notes: list[Note]) -> AbstractContextManager[None]:
    """Append this process's notes to `notes` instead of showing them."""
    return forwarded(lambda record: notes.append((record.levelno, record.getMessage())), logging.INFO)


class ClientNotes:
    """Logs the clients' notes here, once each, however many processes made the same remark."""

    def __init__(self) -> None:
        self._seen: set[Note] = set()
        self._lock = threading.Lock()

    def add(self, level: int, text: str) -> None:
        with self._lock:
            if (level, text) not in self._seen:
                self._seen.add((level, text))
                log.log(level, "%s", text)

    def add_record(self, record: logging.LogRecord) -> None:
        self.add(record.levelno, record.getMessage())
