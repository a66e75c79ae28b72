"""The node's log, where the recorder's own faults end up."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

_faults: set[str] = set()


def say(text: str, level: int = logging.INFO) -> None:
    logger = logging.getLogger("tracekit")
    if logger.hasHandlers() and logger.isEnabledFor(level):
        logger.log(level, "%s", text)
    else:  # A node sets up no log but Flower's.
        logging.getLogger("flwr").log(level, "tracekit: %s", text)


def report_fault(task: str, error: Exception) -> None:
    """Log that `task` failed, once a process."""
    if task not in _faults:
        _faults.add(task)
        say(f"Could not {task} ({type(error).__name__}: {error}). Training goes on.", logging.WARNING)


@contextmanager
def guarded(task: str) -> Iterator[None]:
    """Keep a fault of ours away from the app."""
    try:
        yield
    except Exception as error:
        report_fault(task, error)
