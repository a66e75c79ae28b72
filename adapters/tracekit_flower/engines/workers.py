"""The caller's handles on worker processes, and the spare workers that wait for the next run."""

import atexit
import os
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tracekit_flower.engines import nursery
from tracekit_flower.engines.lines import Line
from tracekit_flower.engines.processes import ProcessGroup

_EXIT_SECONDS = 10


class Worker:
    """A process that runs `serving.serve`, with whatever it starts in turn."""

    def __init__(self, *scratch: Path, modules: Sequence[str] | None = None) -> None:
        self.group = ProcessGroup(*scratch)
        self.line = Line(nursery.fork(self.group, nursery.shareable() if modules is None else modules))

    def alive(self) -> bool:
        """Whether an idle worker is still there."""
        try:
            return bool(self.line.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def hang_up(self) -> None:
        """Wake any thread that is waiting for this worker."""
        with suppress(OSError):
            self.line.socket.shutdown(socket.SHUT_RDWR)

    def kill(self, patience: float = 0) -> None:
        self.group.close(patience)
        self.line.close()


def dismiss(workers: Sequence[Worker]) -> None:
    """Let idle workers exit as any program does, so that files an app left open are written out."""
    deadline = time.monotonic() + _EXIT_SECONDS
    try:
        for worker in workers:
            with suppress(OSError):
                worker.line.socket.shutdown(socket.SHUT_WR)
        for worker in workers:
            with suppress(OSError):
                worker.line.socket.settimeout(max(deadline - time.monotonic(), 0))
                worker.line.socket.recv(1)
    finally:
        for worker in workers:
            worker.kill()


_spare: list[Worker] = []


def hire() -> Worker:
    """A spare worker, whose caches are warm, or else a new one."""
    with suppress(IndexError):
        while not (worker := _spare.pop()).alive():
            worker.kill()
        return worker
    return Worker()


def keep(workers: Sequence[Worker]) -> None:
    _spare.extend(workers)


@atexit.register
def release() -> None:
    """End the spare workers, and so free the data that they hold."""
    while _spare:
        _spare.pop().kill()


def _forget() -> None:
    while _spare:
        _spare.pop().group.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
