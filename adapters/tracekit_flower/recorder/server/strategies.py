"""What never crosses the Grid: the start and the end of a round, and the metrics that the server computes."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from types import SimpleNamespace
from typing import Any

from flwr.app import ArrayRecord
from flwr.serverapp.strategy import Strategy

from tracekit.patches import patched
from tracekit_flower.compat import WEIGHT_KEYS
from tracekit_flower.hooks import Proceed, ServerLoop, Step, Subscriber, subscribed
from tracekit_flower.recorder.dp_settings import names_dp
from tracekit_flower.recorder.server.guard import Guard
from tracekit_flower.recorder.server.rounds import Rounds
from tracekit_flower.recorder.updates import legacy_model

_RESULT_GROUPS = {
    "train": "train_metrics_clientapp",
    "evaluate": "evaluate_metrics_clientapp",
    "central": "evaluate_metrics_serverapp",
}


class StrategyWatcher(Subscriber):
    """Follows the steps of a strategy, of the Message API or legacy, and tells the rounds."""

    def __init__(self, rounds: Rounds, guard: Guard, on_strategy: Callable[[str], None]) -> None:
        self.rounds, self.guard, self._on_strategy = rounds, guard, on_strategy
        self.on_instructions: Callable[[Any], None] | None = None
        """Given the clients that a legacy strategy has picked."""
        self.saw_strategy = False
        self._inside = False
        self._last_step: str | None = None
        """The step that ends a round, while Flower's own loop runs."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the strategies of this thread."""
        thread, outer = threading.get_ident(), own_watcher()
        with subscribed(self):
            _watchers[thread] = self
            try:
                yield
            finally:
                if outer is None:
                    del _watchers[thread]
                else:
                    _watchers[thread] = outer

    def loop(self, loop: ServerLoop, proceed: Proceed) -> Any:
        if current_watcher() is not self or not isinstance(loop.owner, Strategy):
            return proceed()
        self.guard(self._meet, loop.strategy)
        self.guard(self.rounds.restart)
        last_step = "aggregate_evaluate" if loop.arguments.get("evaluate_fn") is None else "evaluate_fn"
        self.rounds.steered = not loop.overridden
        try:
            with patched(self, "_last_step", None if loop.overridden else last_step):
                result = proceed()
        finally:
            self.rounds.steered = self.rounds.announced = False
        if loop.overridden:
            self.guard(self._read_result, result)
        return result

    def step(self, step: Step, proceed: Proceed) -> Any:
        # What a strategy calls on those inside it is its own business.
        if current_watcher() is not self or self._inside:
            return proceed()
        self.guard(self._before, step)
        self.guard(self._see_results, step.results)
        self._inside = True
        try:
            result = proceed()
        finally:
            self._inside = False
        if step.name in ("aggregate_train", "aggregate_fit"):
            self.guard(self._see_aggregate, step, result)
        self.guard(self._after, step, result)
        return result

    def history(self, group: str, round: Any, loss: Any, metrics: Mapping[str, Any] | None) -> None:
        if current_watcher() is self:
            self.guard(self.rounds.add_metrics, group, _metrics((loss, metrics), with_loss=True), round, again=True)

    def _meet(self, strategy: Any) -> None:
        """Learn a strategy's name, which metric it weighs clients by, and if it applies differential privacy."""
        self.saw_strategy = True
        found = layers(strategy)
        keys = [getattr(layer, "weighted_by_key", None) for layer in found]
        self.rounds.weight_keys = (*(key for key in keys if isinstance(key, str)), *WEIGHT_KEYS)
        for layer in found:
            if any(names_dp(kind.__name__) for kind in type(layer).__mro__):
                self.rounds.notice_privacy(f"its strategy {type(layer).__name__}")
            attributes = getattr(layer, "__dict__", {}).items()
            self.rounds.look_for_privacy({name: value for name, value in attributes if isinstance(value, int | float)})
        self._on_strategy(name_of(strategy))

    def _before(self, step: Step) -> None:
        if not self.saw_strategy:
            self._meet(step.strategy)
        if step.name == "initialize_parameters":
            self.rounds.restart()
        elif step.name.startswith("configure"):
            self.rounds.announce(step.round, training=step.phase == "train")
            if step.name == "configure_fit":
                self.rounds.steered = True
                self._last_step = "legacy"
        elif step.name.startswith("evaluate") and step.round == 0:
            self.rounds.enter(0)

    def _see_results(self, results: Any) -> None:
        models = [legacy_model(result) for _, result in results] if isinstance(results, list) else []
        if self.rounds.current and models and all(model == models[0] for model in models):
            self.rounds.current.add_secure_mean(models[0], len(models))

    def _see_aggregate(self, step: Step, result: Any) -> None:
        model = result[0] if isinstance(result, tuple) and result else None
        # A loop of the app's own may do anything with the aggregate, so there only the next message tells.
        if self.rounds.replies_are_models is not None or model is None or self._last_step is None:
            return
        methods = [getattr(type(layer), step.name, layer) for layer in layers(step.strategy)]
        if all(method.__module__.startswith("flwr.") for method in methods):
            self.rounds.replies_are_models = True  # Flower's own strategies take nothing else.
        elif isinstance(model, ArrayRecord):
            self.rounds.see_next_model({key: array.data for key, array in model.items()})
        else:
            self.rounds.see_next_model(legacy_model(SimpleNamespace(parameters=model)))

    def _after(self, step: Step, result: Any) -> None:
        rounds, name = self.rounds, step.name
        if name.startswith(("configure", "initialize")):
            if self.on_instructions and isinstance(result, list):
                self.on_instructions(result)
            if name == "configure_evaluate" and self._last_step == "legacy" and not result:
                rounds.announced = False
                rounds.finish()
            return
        if step.phase is None:
            rounds.add_metrics("central", _metrics(result, with_loss=True), step.round, again=True)
        else:
            rounds.steered = True
            rounds.announced = False
            rounds.add_metrics(step.phase, _metrics(result, with_loss=step.phase == "evaluate"))
        if rounds.current and rounds.current.unsaved:
            rounds.current.ended = monotonic()
        last_step = "aggregate_evaluate" if self._last_step == "legacy" else self._last_step
        if name == last_step or (name == "evaluate" and step.round == 0):
            rounds.finish()
        elif last_step is None:
            rounds.checkpoint(even_if_steered=True)

    def _read_result(self, result: Any) -> None:
        """Take the metrics that a loop of the app's own returns, since it may compute them where no hook sees."""
        for group, attribute in _RESULT_GROUPS.items():
            for number, metrics in getattr(result, attribute, {}).items():
                self.rounds.add_metrics(group, metrics, number, again=True)
        self.rounds.checkpoint()


_watchers: dict[int, StrategyWatcher] = {}


def own_watcher() -> StrategyWatcher | None:
    """The watcher of the run that this thread started."""
    return _watchers.get(threading.get_ident())


def current_watcher() -> StrategyWatcher | None:
    """This thread's watcher or, since an app may start threads, the only one there is."""
    everyone = list(_watchers.values())
    return own_watcher() or (everyone[0] if len(everyone) == 1 else None)


def layers(strategy: object) -> list[Any]:
    """A strategy and those inside it, as Flower's wrappers for differential privacy hold them."""
    found: list[Any] = []
    while strategy is not None and len(found) < 8:
        found.append(strategy)
        strategy = getattr(strategy, "__dict__", {}).get("strategy")
    return found


def name_of(strategy: object) -> str:
    """What a trace calls a strategy: `FedAvg`, or `Wrapper(FedAvg)`."""
    found = layers(strategy)
    return "(".join(type(layer).__name__ for layer in found) + ")" * (len(found) - 1)


def _metrics(result: Any, *, with_loss: bool) -> Mapping[Any, Any]:
    """The metrics in what a strategy returned: they stand alone, or second in a pair whose first may be the loss."""
    first, metrics = result if isinstance(result, tuple) and len(result) == 2 else (None, result)
    metrics = metrics if isinstance(metrics, Mapping) else {}
    return {**metrics, "loss": first} if with_loss and first is not None else metrics
