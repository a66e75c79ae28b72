"""Running an app's ServerApp for the plan's number of rounds, with the chosen strategy."""

import copy
import inspect
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.common import GetParametersIns, Parameters
from flwr.server import Server
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from tracekit.errors import ReplayError
from tracekit_flower import compat
from tracekit_flower.config import Config
from tracekit_flower.grid_wrapper import GridWrapper
from tracekit_flower.replays.app.chance import seeded
from tracekit_flower.replays.app.failures import explained
from tracekit_flower.replays.app.messages import work_of
from tracekit_flower.replays.app.session import Session
from tracekit_flower.replays.strategies import StrategyChoice, swapped

PATIENCE_SECONDS, _POLLS = 10.0, 5


def run_server(
    session: Session,
    grid: Grid,
    config: Config,
    rounds: int,
    seed: int,
    choice: StrategyChoice | None = None,
    *,
    rehearsal: bool = False,
) -> bool:
    """Whether the app used one of Flower's loops. In a loop of its own, only its config can set the rounds."""
    loops = _Loops(rounds, choice, rehearsal)
    context = Context(grid.run.run_id, compat.SERVER_NODE, {}, RecordDict(), config)
    with session.active(), explained("The app's server failed.", session.mirror):
        with seeded(seed):
            app = session.load("serverapp")
        with seeded(seed), loops.hooked():
            app(_Checked(grid, loops), context)
    return loops.entered


class _Loops:
    """Flower's three ways to run a strategy: `Strategy.start`, the legacy `Server`, and the legacy workflow."""

    def __init__(self, rounds: int, choice: StrategyChoice | None, rehearsal: bool) -> None:
        self.rounds, self.choice, self._rehearsal = rounds, choice, rehearsal
        self.entered = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        start, fit, workflow = Strategy.start, Server.fit, DefaultWorkflow.__call__
        signature = inspect.signature(start)

        def our_start(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            strategy = self._strategy(given.pop("self"), legacy=False)
            if self._rehearsal:
                given["evaluate_fn"] = None
            return start(strategy, **{**given, "num_rounds": self.rounds})

        def our_fit(server: Server, num_rounds: int, timeout: float | None) -> Any:
            server.strategy = self._strategy(server.strategy, True, partial(_clients_model, server, timeout))
            return fit(server, self.rounds, timeout)

        def our_workflow(flow: DefaultWorkflow, grid: Grid, context: Any) -> None:
            context.strategy = self._strategy(context.strategy, legacy=True)
            context.config = replace(context.config, num_rounds=self.rounds)
            workflow(flow, grid, context)

        with (
            patch.object(Strategy, "start", our_start),
            patch.object(Server, "fit", our_fit),
            patch.object(DefaultWorkflow, "__call__", our_workflow),
        ):
            yield

    def _strategy(self, own: Any, legacy: bool, parameters: Any = None) -> Any:
        self.entered = True
        strategy = swapped(own, self.choice, legacy, parameters) if self.choice else own
        if self._rehearsal and legacy:
            strategy = copy.copy(strategy)
            strategy.evaluate = lambda *args, **kwargs: None
        return strategy


def _clients_model(server: Server, timeout: float | None) -> Parameters:
    """What the legacy server would fetch later, but some strategies must have from the start."""
    [client] = server.client_manager().sample(1)
    return client.get_parameters(GetParametersIns({}), timeout, 0).parameters


class _Checked(GridWrapper):
    """Stops a server's own loop if it would wait for ever, or if its strategy was to be swapped."""

    def __init__(self, inner: Grid, loops: _Loops) -> None:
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
        if self._loops.choice and not self._loops.entered and any(work_of(message) == "train" for message in messages):
            raise ReplayError(
                f"--strategy {self._loops.choice} cannot be applied: the app's server runs a loop of its own, which "
                "would be lost. Change the strategy in the app's code instead, or leave out --strategy."
            )
        return messages
