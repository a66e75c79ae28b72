"""Logging across processes: our notes reach the caller, and Flower's running commentary does not."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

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


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[Note], object]) -> None:
        super().__init__()
        self.send = send

    def emit(self, record: logging.LogRecord) -> None:
        self.send((record.levelno, self.format(record)))


@contextmanager
def forwarded(send: Callable[[Note], object]) -> Iterator[None]:
    """Hand this process's notes to `send` instead of showing them."""
    handlers, level, propagate = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_Forwarder(send)], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, log.propagate = handlers, propagate
        log.setLevel(level)
