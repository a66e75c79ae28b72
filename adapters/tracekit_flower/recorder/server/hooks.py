"""Where the watcher is attached to Flower's strategies and History, for as long as a recorder runs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

from flwr.server import History
from flwr.server.strategy import Strategy as LegacyStrategy
from flwr.serverapp.strategy import Strategy

from tracekit.patches import Hook, Shared, intercepted, patched
from tracekit_flower.recorder.server.watcher import Watcher

_STEPS = ("configure_train", "aggregate_train", "configure_evaluate", "aggregate_evaluate")
_LEGACY_STEPS = ("initialize_parameters", "configure_fit", "aggregate_fit", "evaluate", *_STEPS[2:])
_HISTORY = {
    "add_loss_centralized": ("central", "loss"),
    "add_metrics_centralized": ("central", "metrics"),
    "add_metrics_distributed_fit": ("train", "metrics"),
    "add_loss_distributed": ("evaluate", "loss"),
    "add_metrics_distributed": ("evaluate", "metrics"),
}
_watchers: dict[int, Watcher] = {}


def own_watcher() -> Watcher | None:
    """The watcher of the run that this thread started."""
    return _watchers.get(threading.get_ident())


def current_watcher() -> Watcher | None:
    """This thread's watcher or, since an app may start threads, the only one there is."""
    everyone = list(_watchers.values())
    return own_watcher() or (everyone[0] if len(everyone) == 1 else None)


def _step(name: str, strategy: Any, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    watcher = current_watcher()
    return watcher.step(name, strategy, method, *arguments, **keywords) if watcher else method(*arguments, **keywords)


def _start(own_loop: bool, strategy: Any, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    watcher = current_watcher()
    if watcher is None or (own_loop and type(strategy).start is Strategy.start):
        return method(*arguments, **keywords)
    return watcher.start(own_loop, strategy, method, *arguments, **keywords)


def _history(group: str, kind: str, _: History, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    result = method(*arguments, **keywords)
    given = dict(zip(("server_round", kind), arguments, strict=False)) | keywords
    if watcher := current_watcher():
        watcher.history(group, given.get("server_round"), **{kind: given.get(kind)})
    return result


@contextmanager
def _hooked() -> Iterator[None]:
    flowers_loop = Strategy.start

    # Patched as well as looked up, since a subclass reaches it through `super()`.
    @wraps(flowers_loop)
    def start(strategy: Strategy, /, *arguments: Any, **keywords: Any) -> Any:
        return _start(False, strategy, partial(flowers_loop, strategy), *arguments, **keywords)

    steps: dict[str, Hook] = {name: partial(_step, name) for name in _STEPS}
    with ExitStack() as stack:
        stack.enter_context(patched(Strategy, "start", start))
        stack.enter_context(intercepted(Strategy, steps | {"start": partial(_start, True)}))
        stack.enter_context(intercepted(LegacyStrategy, {name: partial(_step, name) for name in _LEGACY_STEPS}))
        stack.enter_context(intercepted(History, {name: partial(_history, *kind) for name, kind in _HISTORY.items()}))
        yield


_HOOKS = Shared(_hooked)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Send this thread's calls on strategies and History to `watcher`."""
    thread, before = threading.get_ident(), own_watcher()
    with _HOOKS.held():
        _watchers[thread] = watcher
        try:
            yield
        finally:
            if before is None:
                del _watchers[thread]
            else:
                _watchers[thread] = before
