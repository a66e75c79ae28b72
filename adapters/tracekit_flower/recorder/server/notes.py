"""What the recorder tells its user: each thing once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

logger = logging.getLogger("tracekit")


class Notes:
    """Messages by topic, of which only the first is shown."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            logger.warning("%s", message)


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        logging.getLogger("flwr").log(record.levelno, "tracekit: %s", record.getMessage())


@contextmanager
def in_flower_log() -> Iterator[None]:
    """Show tracekit's notes in the run's own log, unless the app has given them a place."""
    if logger.handlers:
        yield
        return
    handler, level, propagate = _Forward(), logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(level or logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
