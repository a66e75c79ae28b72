"""A replay of the user's app: its server and its engine run in a sandbox, and this process writes the trace."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tracekit.errors import ReplayError
from tracekit.format import Writer
from tracekit.schema import Round, Run
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import UNSEEN, Sandbox
from tracekit_flower.recorder.server.ledger import OpenWriter
from tracekit_flower.replays.server import Served

log = logging.getLogger("tracekit")
OnRound = Callable[[Round], object] | None


def run_sandboxed(sandbox: Sandbox, run: Callable[[OnRound, OpenWriter], Served], on_round: OnRound) -> Served:
    """Call `run` in `sandbox`, and close that. A refused write ends the run with its round, even if the app goes on."""
    rules = sandbox.rules
    try:
        if not sandbox.by_kernel:
            log.warning("%s", UNSEEN)
        served = sandbox.call(partial(_with_remote_writer, run), partial(_finished, rules, on_round), _WriterService())
    except ReplayError as error:
        raise rules.refusal(error) or error from None
    finally:
        sandbox.close(gently=True)
    if refusal := rules.refusal(served.stopped_by):
        return replace(served, stopped_by=refusal)
    if paths := rules.only_read():
        log.warning("The app could read but not change %s. If it is meant to, add --allow-write.", ", ".join(paths[:3]))
    return served


def _finished(rules: Rules, on_round: OnRound, round: Round) -> None:
    if refusal := rules.refusal():
        raise refusal
    if on_round:
        on_round(round)


def _with_remote_writer(
    run: Callable[[OnRound, OpenWriter], Served], on_round: OnRound, service: Callable[..., Path]
) -> Served:
    return run(on_round, partial(_RemoteWriter, service))


class _RemoteWriter(Writer):
    """In the sandbox: a Writer whose calls go to a `_WriterService`."""

    def __init__(self, service: Callable[..., Path], path: Path, run: Run) -> None:
        self._service = service
        self.path = service("open", (path, run), {})

    def append(self, *arguments: Any, **keywords: Any) -> None:
        self.path = self._service("append", arguments, keywords)

    def close(self, *arguments: Any, **keywords: Any) -> None:
        self.path = self._service("close", arguments, keywords)


class _WriterService:
    """Obeys a `_RemoteWriter`, and answers with the trace's path."""

    _writer: Writer | None = None

    def __call__(self, method: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Path:
        if self._writer is None:
            self._writer = Writer(*arguments)
        else:
            getattr(self._writer, method)(*arguments, **keywords)
        return self._writer.path
