"""The strategy and the optimizers that an app shows in passing, while it is rehearsed."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any

from tracekit.patches import patched
from tracekit_flower.hooks import Proceed, ServerLoop, Step, Subscriber, subscribed
from tracekit_flower.recorder.server.strategies import name_of


@dataclass
class Observation:
    """Names, as a trace would have them."""

    strategy: str | None = None
    optimizers: list[str] = field(default_factory=list)
    """The classes of the PyTorch optimizers that were made, in that order."""


@contextmanager
def observing() -> Iterator[Observation]:
    """Fill in an `Observation` of the code inside the block."""
    seen = Observation()
    with subscribed(_StrategyObserver(seen)), ExitStack() as stack:
        if optim := sys.modules.get("torch.optim"):
            initialize = optim.Optimizer.__init__

            @wraps(initialize)
            def noted(optimizer: Any, *args: Any, **kwargs: Any) -> None:
                seen.optimizers.append(type(optimizer).__name__)
                initialize(optimizer, *args, **kwargs)

            stack.enter_context(patched(optim.Optimizer, "__init__", noted))
        yield seen


class _StrategyObserver(Subscriber):
    def __init__(self, seen: Observation) -> None:
        self._seen = seen

    def loop(self, loop: ServerLoop, proceed: Proceed) -> Any:
        self._note(loop.strategy)
        return proceed()

    def step(self, step: Step, proceed: Proceed) -> Any:
        self._note(step.strategy)
        return proceed()

    def _note(self, strategy: object) -> None:
        if strategy is not None and self._seen.strategy is None:
            self._seen.strategy = name_of(strategy)
