"""Flower's samplers, made to return the plan's picks, so that a strategy writes its messages for the right clients."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import product
from typing import Any

from flwr.server import server as legacy_server
from flwr.server.client_manager import SimpleClientManager
from flwr.server.strategy import FedXgbCyclic
from flwr.serverapp.strategy import fedavg, fedxgb_cyclic, strategy_utils

from tracekit.patches import patched
from tracekit.schema import Phase
from tracekit_flower.hooks import Proceed, Step, Subscriber, subscribed
from tracekit_flower.replays.grids import Participation

_PHASES: dict[str, Phase] = {"configure_train": "train", "configure_fit": "train", "configure_evaluate": "evaluate"}
_configuring: ContextVar[tuple[int, Phase] | None] = ContextVar("configuring", default=None)


class _Configuring(Subscriber):
    """Keeps the round and phase that a strategy is picking clients for, since its sampler is not told."""

    def step(self, step: Step, proceed: Proceed) -> Any:
        if step.name not in _PHASES or not isinstance(step.round, int):
            return proceed()
        token = _configuring.set((step.round, _PHASES[step.name]))
        try:
            messages = proceed()
            # A generator would pick its clients only after this step.
            return list(messages) if isinstance(messages, Iterator) else messages
        finally:
            _configuring.reset(token)


@contextmanager
def planned_sampling(participation: Participation) -> Iterator[None]:
    """Inside the block, both of Flower's APIs sample as planned and never wait for more nodes than there are."""

    def sample_nodes(grid: Any, min_available_nodes: int, sample_size: int) -> tuple[list[int], list[int]]:
        return participation.pick(sample_size, _configuring.get()), participation.nodes

    def sample(self: SimpleClientManager, num_clients: int, min_num_clients: Any = None, criterion: Any = None) -> Any:
        self.wait_for(len(participation.nodes))
        among = criterion and [node for node in participation.nodes if criterion.select(self.clients[str(node)])]
        return [self.clients[str(node)] for node in participation.pick(num_clients, _configuring.get(), among)]

    def in_order(ask_all: Callable[..., Any]) -> Callable[..., Any]:
        # The legacy server gathers results in a set, whose order changes the sum, and swallows exceptions.
        def ask(client_instructions: list[Any], *arguments: Any, **keywords: Any) -> Any:
            results, failures = ask_all(client_instructions, *arguments, **keywords)
            participation.check()
            places = {proxy.cid: place for place, (proxy, _) in enumerate(client_instructions)}
            return sorted(results, key=lambda result: places[result[0].cid]), failures

        return ask

    def unless_empty(configure: Callable[..., Any], phase: Phase) -> Callable[..., Any]:
        # The cyclic strategies divide by the number of their picks.
        def configuring(self: object, server_round: int, *arguments: Any, **keywords: Any) -> Any:
            anyone = participation.pick(1, (server_round, phase))
            return configure(self, server_round, *arguments, **keywords) if anyone else []

        return configuring

    with subscribed(_Configuring()), ExitStack() as patches:
        for cyclic, (name, phase) in product((FedXgbCyclic, fedxgb_cyclic.FedXgbCyclic), _PHASES.items()):
            if hasattr(cyclic, name):
                patches.enter_context(patched(cyclic, name, unless_empty(getattr(cyclic, name), phase)))
        for module in (strategy_utils, fedavg, fedxgb_cyclic):
            patches.enter_context(patched(module, "sample_nodes", sample_nodes))
        patches.enter_context(patched(SimpleClientManager, "sample", sample))
        for name in ("fit_clients", "evaluate_clients"):
            patches.enter_context(patched(legacy_server, name, in_order(getattr(legacy_server, name))))
        yield
