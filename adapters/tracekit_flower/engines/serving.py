"""The inside of a worker process: it takes on a run's client, then answers batches of messages."""

import faulthandler
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from tracekit_flower import compat
from tracekit_flower.engines import logs
from tracekit_flower.engines.briefing import Briefing
from tracekit_flower.engines.lines import BROKEN, Line


def serve(descriptor: int) -> None:
    """Obey requests until the line closes: a Briefing, a batch, or a function to call with the line."""
    line = Line(socket.socket(fileno=_own(descriptor)))
    faulthandler.enable()
    _reseed()
    said: list[logs.Note] = []
    with compat.server_identity():
        while True:
            try:
                request: Briefing | Callable[[Line], None] | list[Any] = line.receive()
            except BROKEN:
                return
            if isinstance(request, Briefing):
                with logs.collected(said):
                    host = request.host()
            elif callable(request):
                request(line)
            else:
                with logs.collected(said):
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
