"""The inside of a worker process: it takes on a run's client, then answers batches of messages."""

import faulthandler
import logging
import os
import pickle
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import invalidate_caches
from pathlib import Path
from typing import Any

import numpy as np

from tracekit_flower.engines import internals, notes
from tracekit_flower.engines.hosting import Host
from tracekit_flower.engines.lines import BROKEN, Line
from tracekit_flower.engines.processes import ONE_THREAD


@dataclass(frozen=True)
class Briefing:
    """A run's pickled client, and the caller's surroundings, which may have changed since the worker was born."""

    client: bytes
    nodes: int
    batched: bool = False
    folder: Path = field(default_factory=Path.cwd)
    path: list[str] = field(default_factory=lambda: list(sys.path))
    environment: dict[str, str] = field(default_factory=lambda: {**os.environ, **ONE_THREAD})
    log_level: int = field(default_factory=notes.flower_log_level)

    def __call__(self) -> Any:
        os.chdir(self.folder)
        sys.path[:] = self.path
        invalidate_caches()
        os.environ.clear()
        os.environ.update(self.environment)
        logging.getLogger("flwr").setLevel(self.log_level)
        return pickle.loads(self.client)()


def serve(descriptor: int) -> None:
    """Obey requests until the line closes: a Briefing, a batch, or a function to call with the Host."""
    line = Line(socket.socket(fileno=_own(descriptor)))
    faulthandler.enable()
    _reseed()
    said: list[notes.Note] = []
    with internals.server_identity(), notes.forwarded(said.append):
        while True:
            try:
                request: Briefing | Callable[[Host], None] | list[Any] = line.receive()
            except BROKEN:
                return
            if isinstance(request, Briefing):
                host = Host(request, request.nodes)
            elif callable(request):
                request(host)
            else:
                answers = host.answer(request)
                sys.stdout.flush()
                try:
                    line.send((answers, said))
                except BROKEN:
                    return
                said.clear()
                del answers
            del request  # An idle worker holds no weights.


def _own(descriptor: int) -> int:
    """A copy of the line's descriptor, such that the line closes exactly when this process ends.

    The original stays open through the interpreter's shutdown. Children, such as a DataLoader's workers, get neither.
    """
    os.set_inheritable(descriptor, False)
    held = [descriptor, os.dup(descriptor)]

    def let_go() -> None:
        with Path(os.devnull).open() as nothing:
            while held:
                os.dup2(nothing.fileno(), held.pop(), inheritable=False)

    os.register_at_fork(after_in_child=let_go)
    return held[1]


def _reseed() -> None:
    """Forked workers would otherwise all draw the same numbers from the global generators."""
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
