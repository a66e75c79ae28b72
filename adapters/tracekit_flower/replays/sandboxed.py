"""A replay of the user's app: its server and its engine run in a sandbox, and this process writes the trace."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tracekit.errors import ReplayError
from tracekit.schema import Round
from tracekit_flower.confinement.rules import Rules
from tracekit_flower.confinement.sandbox import UNSEEN, Sandbox
from tracekit_flower.recorder.server.guard import Guard
from tracekit_flower.recorder.server.rounds import Emit
from tracekit_flower.recorder.sink import Sink
from tracekit_flower.replays.server import OnRound, Served

log = logging.getLogger("tracekit")
Serve = Callable[[Emit, OnRound], tuple[object, BaseException | None]]


def run_sandboxed(sandbox: Sandbox, serve: Serve, path: Path | None, on_round: OnRound) -> Served:
    """Call `serve` in `sandbox`, and close that. A refused write ends the run with its round, whatever the app does."""
    rules, sink = sandbox.rules, Sink(path)
    try:
        if not sandbox.by_kernel:
            log.warning("%s", UNSEEN)
        result, stopped_by = sandbox.call(serve, partial(Guard(), sink), partial(_finished, rules, on_round))
    except ReplayError as error:
        raise rules.refusal(error) or error from None
    finally:
        sandbox.close(gently=True)
    if refusal := rules.refusal(stopped_by):
        stopped_by = refusal
    elif paths := rules.only_read():
        log.warning("The app could read but not change %s. If it is meant to, add --allow-write.", ", ".join(paths[:3]))
    return Served.of(sink, result, stopped_by)


def _finished(rules: Rules, on_round: OnRound, round: Round) -> None:
    if refusal := rules.refusal():
        raise refusal
    if on_round:
        on_round(round)
