"""Running an app's ServerApp for the plan's number of rounds, with the chosen strategy."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

from flwr.app import Context, Message, RecordDict
from flwr.server import Server
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from tracekit.errors import ReplayError
from tracekit_flower.apps.chance import seeded
from tracekit_flower.apps.failures import explained
from tracekit_flower.apps.messages import work_of
from tracekit_flower.apps.session import Session
from tracekit_flower.apps.swapping import swapped
from tracekit_flower.engines import internals
from tracekit_flower.engines.grids import GridWrapper
from tracekit_flower.overrides import Config
from tracekit_flower.replaying.strategies import StrategyChoice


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
    loops = _Loops(rounds, choice, len(list(grid.get_node_ids())) if rehearsal else None)
    context = Context(grid.run.run_id, internals.SERVER_NODE, {}, RecordDict(), config)
    with session.active(), explained("The app's server failed.", session.mirror):
        with seeded(seed):
            app = session.load("serverapp")
        with seeded(seed), loops.hooked():
            app(_Checked(grid, loops) if choice else grid, context)
    return loops.entered


class _Loops:
    """Flower's three ways to run a strategy: `Strategy.start`, the legacy `Server`, and the legacy workflow."""

    def __init__(self, rounds: int, choice: StrategyChoice | None, rehearsed_nodes: int | None) -> None:
        self.rounds, self.choice, self._rehearsed_nodes = rounds, choice, rehearsed_nodes
        self.entered = False

    @contextmanager
    def hooked(self) -> Iterator[None]:
        start, fit, workflow = Strategy.start, Server.fit, DefaultWorkflow.__call__
        signature = inspect.signature(start)

        def our_start(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs).arguments
            strategy = self._strategy(given.pop("self"), legacy=False)
            if self._rehearsed_nodes:
                given["evaluate_fn"] = None
            return start(strategy, **{**given, "num_rounds": self.rounds})

        def our_fit(server: Server, num_rounds: int, timeout: float | None) -> Any:
            server.strategy = self._strategy(server.strategy, True, lambda: server._get_initial_parameters(0, timeout))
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
        if nodes := self._rehearsed_nodes:
            for part in (strategy, getattr(strategy, "strategy", strategy)):
                minimums = {name: value for name, value in vars(part).items() if name.startswith("min_")}
                vars(part).update({name: min(value, nodes) for name, value in minimums.items() if type(value) is int})
            if legacy:
                strategy = copy.copy(strategy)
                strategy.evaluate = lambda *args, **kwargs: None
        return strategy


class _Checked(GridWrapper):
    """Stops a server that starts to train outside Flower's loops, where no strategy can be swapped."""

    def __init__(self, inner: Grid, loops: _Loops) -> None:
        super().__init__(inner)
        self._loops = loops

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return self.inner.push_messages(self._checked(messages))

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        return self.inner.send_and_receive(self._checked(messages), timeout=timeout)

    def _checked(self, messages: Iterable[Message]) -> list[Message]:
        messages = list(messages)
        if not self._loops.entered and any(work_of(message) == "train" for message in messages):
            raise ReplayError(
                f"--strategy {self._loops.choice} cannot be applied: the app's server runs a loop of its own, which "
                "would be lost. Change the strategy in the app's code instead, or leave out --strategy."
            )
        return messages
