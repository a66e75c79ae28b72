"""Running an app's ServerApp for the plan's number of rounds, with the chosen strategy."""

import copy
import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from flwr.app import Context, Message, RecordDict
from flwr.common import GetParametersIns, Parameters
from flwr.server import Server
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from tracekit.errors import ReplayError
from tracekit_flower import compat
from tracekit_flower.config import Config
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.hooks import Proceed, ServerLoop, Subscriber, subscribed
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app.loading import AppImport, explained, reseed
from tracekit_flower.replays.strategies import StrategyChoice, swapped

PATIENCE_SECONDS, _POLLS = 10.0, 5


def run_server(
    imported: AppImport,
    grid: Grid,
    config: Config,
    rounds: int,
    seed: int,
    choice: StrategyChoice | None = None,
    *,
    rehearsal: bool = False,
) -> bool:
    """Run the server, and tell whether it used a loop of Flower's. In its own, only its config can set the rounds."""
    loops = _LoopControl(rounds, choice, rehearsal)
    context = Context(grid.run.run_id, compat.SERVER_NODE, {}, RecordDict(), config)
    imported.enter()
    with explained("The app's server failed.", imported.mirror):
        reseed(seed)
        app = imported.load("serverapp")
        reseed(seed)
        with subscribed(loops):
            app(_OwnLoopGrid(grid, loops), context)
    return loops.entered


class _LoopControl(Subscriber):
    """Sets the rounds and the strategy of Flower's own loops. A rehearsal has no central evaluation."""

    def __init__(self, rounds: int, choice: StrategyChoice | None, rehearsal: bool) -> None:
        self.rounds, self.choice, self._rehearsal = rounds, choice, rehearsal
        self.entered = False

    def loop(self, loop: ServerLoop, proceed: Proceed) -> Any:
        if loop.overridden:
            return proceed()
        self.entered = True
        legacy, given = not isinstance(loop.owner, Strategy), loop.arguments
        if self.choice:
            fetch = partial(_clients_model, loop.owner, given["timeout"]) if isinstance(loop.owner, Server) else None
            loop.strategy = swapped(loop.strategy, self.choice, legacy, fetch)
        if self._rehearsal and legacy:
            loop.strategy = copy.copy(loop.strategy)
            loop.strategy.evaluate = lambda *args, **kwargs: None
        elif self._rehearsal:
            given["evaluate_fn"] = None
        if isinstance(loop.owner, Strategy | Server):
            given["num_rounds"] = self.rounds
        else:
            given["context"].config = replace(given["context"].config, num_rounds=self.rounds)
        return proceed()


def _clients_model(server: Server, timeout: float | None) -> Parameters:
    """What the legacy server would fetch later, but some strategies must have from the start."""
    [client] = server.client_manager().sample(1)
    return client.get_parameters(GetParametersIns({}), timeout, 0).parameters


class _OwnLoopGrid(GridWrapper):
    """Stops a server's own loop if it would wait for ever, or if its strategy was to be swapped."""

    def __init__(self, inner: Grid, loops: _LoopControl) -> None:
        super().__init__(inner)
        self._loops = loops
        self._polls, self._since = 0, time.monotonic()

    def get_node_ids(self) -> Iterable[int]:
        nodes = list(self.inner.get_node_ids())
        if sys._getframe(1).f_globals["__name__"].startswith("flwr."):  # The legacy layer asks all the time.
            return nodes
        self._since = self._since if self._polls else time.monotonic()
        self._polls += 1
        if not self._loops.entered and self._polls > _POLLS and time.monotonic() - self._since > PATIENCE_SECONDS:
            raise ReplayError(
                f"The app's server keeps waiting for nodes, but all {len(nodes):,} of the fleet are there. "
                "Lower its minimum with --run-config, or draw a larger fleet with --clients."
            )
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(self._checked(messages))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.inner.send_and_receive(self._checked(messages), timeout=timeout)

    def _checked(self, messages: Iterable[Message]) -> list[Message]:
        messages, self._polls = list(messages), 0
        if self._loops.choice and not self._loops.entered and any(phase_of(message) == "train" for message in messages):
            raise ReplayError(
                f"--strategy {self._loops.choice} cannot be applied: the app's server runs a loop of its own, which "
                "would be lost. Change the strategy in the app's code instead, or leave out --strategy."
            )
        return messages
