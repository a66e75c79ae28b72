"""The one place where Flower's loops, strategies and History are intercepted.

Whoever needs to follow or change a server's run writes a `Subscriber`. Flower is patched when the first one
subscribes, and is left as it was found when the last one leaves.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, Literal

from flwr.server import History, Server
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import Strategy

from tracekit.patches import Shared, intercepted, patched

Phase = Literal["train", "evaluate"]
Proceed = Callable[[], Any]
"""Goes on with an intercepted call, and returns its result."""

_PHASES: dict[str, Phase] = {
    "configure_train": "train",
    "configure_fit": "train",
    "aggregate_train": "train",
    "aggregate_fit": "train",
    "configure_evaluate": "evaluate",
    "aggregate_evaluate": "evaluate",
}
_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_LEGACY_STEPS = ("initialize_parameters", "configure_fit", "aggregate_fit", "evaluate", *_STEPS[2:])
_HISTORY = {
    "add_loss_centralized": "central",
    "add_metrics_centralized": "central",
    "add_metrics_distributed_fit": "train",
    "add_loss_distributed": "evaluate",
    "add_metrics_distributed": "evaluate",
}


@dataclass
class ServerLoop:
    """A call that runs a strategy's rounds. A subscriber may change its strategy and arguments before it proceeds."""

    owner: Any
    """The Strategy whose `start` is called, the legacy Server whose `fit` is, or the DefaultWorkflow."""
    arguments: dict[str, Any]
    overridden: bool
    """Whether this is the app's own method. If that calls Flower's through `super()`, a second loop begins."""

    @property
    def strategy(self) -> Any:
        return self.owner if isinstance(self.owner, Strategy) else getattr(self._holder, "strategy", None)

    @strategy.setter
    def strategy(self, strategy: Any) -> None:
        if isinstance(self.owner, Strategy):
            self.owner = strategy
        else:
            self._holder.strategy = strategy

    @property
    def _holder(self) -> Any:
        return self.owner if isinstance(self.owner, Server) else self.arguments.get("context")


@dataclass
class Step:
    """A call of one of a strategy's methods, or of the `evaluate_fn` that its `start` was given."""

    name: str
    strategy: Any
    round: Any
    """As the caller gave it, so not always a number."""
    phase: Phase | None
    results: Any
    """The clients' results, if the method is the legacy `aggregate_fit`."""


class Subscriber:
    """Is told of the calls in every thread. The latest to subscribe is told first."""

    def loop(self, loop: ServerLoop, proceed: Proceed) -> Any:
        return proceed()

    def step(self, step: Step, proceed: Proceed) -> Any:
        return proceed()

    def history(self, group: str, round: Any, loss: Any, metrics: Mapping[str, Any] | None) -> None:
        """A legacy loop has put a loss or metrics into its History. `group` is "central", "train" or "evaluate"."""


_subscribers: list[Subscriber] = []


@contextmanager
def subscribed(subscriber: Subscriber) -> Iterator[None]:
    """Tell `subscriber` of the calls inside the block."""
    with _PATCHES.held():
        _subscribers.append(subscriber)
        try:
            yield
        finally:
            _subscribers.remove(subscriber)


@contextmanager
def _patches() -> Iterator[None]:
    with ExitStack() as stack:
        for base, name in ((Strategy, "start"), (Server, "fit"), (DefaultWorkflow, "__call__")):
            stack.enter_context(patched(base, name, _flowers_loop(getattr(base, name))))
        steps = {name: partial(_step, name) for name in _STEPS}
        stack.enter_context(intercepted(Strategy, {**steps, "start": partial(_own_loop, Strategy, "start")}))
        stack.enter_context(intercepted(Server, {"fit": partial(_own_loop, Server, "fit")}))
        stack.enter_context(_legacy_steps(LegacyStrategy))
        stack.enter_context(intercepted(History, {name: partial(_history, name) for name in _HISTORY}))
        yield


def _legacy_steps(base: type) -> AbstractContextManager[None]:
    return intercepted(base, {name: partial(_step, name) for name in _LEGACY_STEPS})


_PATCHES = Shared(_patches)


def _tell(event: ServerLoop | Step, call: Proceed, told: tuple[Subscriber, ...] = ()) -> Any:
    """Pass `event` through the subscribers to `call`. One that subscribes on the way is told too."""
    waiting = [subscriber for subscriber in _subscribers.copy() if subscriber not in told]
    if not waiting:
        return call()
    subscriber = waiting[-1]
    proceed = partial(_tell, event, call, (*told, subscriber))
    return subscriber.step(event, proceed) if isinstance(event, Step) else subscriber.loop(event, proceed)


def _flowers_loop(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def loop(owner: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return _run_loop(owner, lambda chosen: partial(function, chosen), arguments, keywords, overridden=False)

    return loop


def _own_loop(base: type, name: str, owner: Any, method: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if getattr(type(owner), name) is getattr(base, name):
        return method(*arguments, **keywords)
    return _run_loop(owner, lambda _: method, arguments, keywords, overridden=True)


def _run_loop(
    owner: Any, method_of: Callable[[Any], Any], arguments: tuple[Any, ...], keywords: dict[str, Any], overridden: bool
) -> Any:
    """Tell the subscribers of a loop, and run it as they leave it. `method_of` gives an owner's bound method."""
    parameters = inspect.signature(method_of(owner)).parameters.values()
    names = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD][: len(arguments)]
    loop = ServerLoop(owner, dict(zip(names, arguments, strict=False)) | keywords, overridden)

    def call() -> Any:
        given = dict(loop.arguments)
        if given.get("evaluate_fn") is not None:
            given["evaluate_fn"] = partial(_step, "evaluate_fn", loop.owner, given["evaluate_fn"])
        named = [given.pop(name) for name in names]
        return method_of(loop.owner)(*named, *arguments[len(names) :], **given)

    with ExitStack() as stack:
        if loop.strategy is not None and not isinstance(loop.strategy, Strategy | LegacyStrategy):
            # A legacy loop runs any object that has a strategy's methods.
            stack.enter_context(_legacy_steps(type(loop.strategy)))
        return _tell(loop, call)


def _step(name: str, strategy: Any, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    given = dict(zip(("server_round", "results"), arguments, strict=False)) | keywords
    results = given.get("results") if name == "aggregate_fit" else None
    step = Step(name, strategy, given.get("server_round"), _PHASES.get(name), results)
    return _tell(step, partial(method, *arguments, **keywords))


def _history(name: str, _: History, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = method(*arguments, **keywords)
    given = dict(zip(("server_round", "loss" if "loss" in name else "metrics"), arguments, strict=False)) | keywords
    for subscriber in _subscribers.copy():
        subscriber.history(_HISTORY[name], given.get("server_round"), given.get("loss"), given.get("metrics"))
    return result
