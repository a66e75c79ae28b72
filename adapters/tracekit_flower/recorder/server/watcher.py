"""What never crosses the Grid: the start and the end of a round, and the metrics that the server computes."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from time import monotonic
from types import SimpleNamespace
from typing import Any

from flwr.app import ArrayRecord

from tracekit_flower.compat import WEIGHT_KEYS
from tracekit_flower.recorder.dp_settings import names_dp
from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.server.book import Book
from tracekit_flower.recorder.server.guard import Guard
from tracekit_flower.recorder.updates import legacy_model

_RESULT_GROUPS = {
    "train": "train_metrics_clientapp",
    "evaluate": "evaluate_metrics_clientapp",
    "central": "evaluate_metrics_serverapp",
}


def layers(strategy: object) -> list[Any]:
    """A strategy and those inside it, as Flower's wrappers for differential privacy hold them."""
    found: list[Any] = []
    while strategy is not None and len(found) < 8:
        found.append(strategy)
        strategy = getattr(strategy, "__dict__", {}).get("strategy")
    return found


def with_argument(method: Callable[..., Any], name: str, change: Callable[[Any], Any], *given: Any) -> tuple[Any, Any]:
    """The arguments and keywords `given` to `method`, with the one called `name` changed if it is there."""
    arguments, keywords = given
    if keywords.get(name) is not None:
        return arguments, {**keywords, name: change(keywords[name])}
    with suppress(TypeError, ValueError):
        bound = inspect.signature(method).bind(*arguments, **keywords)
        if bound.arguments.get(name) is not None:
            bound.arguments[name] = change(bound.arguments[name])
            return bound.args, bound.kwargs
    return arguments, keywords


def _stated(arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> object:
    return arguments[0] if arguments else keywords.get("server_round")


class Watcher:
    """Follows a strategy's methods, of the Message API or legacy, and tells the book."""

    def __init__(self, book: Book, guard: Guard) -> None:
        self.book, self.guard = book, guard
        self.on_instructions: Callable[[Any], None] | None = None
        """Given the clients that a legacy strategy has picked."""
        self.saw_strategy = False
        self._inside = False
        self._last_step: str | None = None
        """The step that ends a round, while Flower's own loop runs."""

    def step(self, name: str, strategy: Any, method: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Run one method of a strategy. What it calls on strategies inside it is its own business."""
        if self._inside:
            return method(*arguments, **keywords)
        stated = _stated(arguments, keywords)
        self.guard(self._before, name, strategy, stated)
        if name == "aggregate_fit":
            self.guard(self._see_results, arguments[1] if len(arguments) > 1 else keywords.get("results"))
        self._inside = True
        try:
            result = method(*arguments, **keywords)
        finally:
            self._inside = False
        if name in ("aggregate_train", "aggregate_fit"):
            self.guard(self._see_aggregate, name, strategy, result)
        self.guard(self._after, name, stated, result)
        return result

    def _before(self, name: str, strategy: Any, stated: object) -> None:
        book = self.book
        if not self.saw_strategy:
            self._meet(strategy)
        if name == "initialize_parameters":
            book.restart()
        elif name in ("configure_train", "configure_fit", "configure_evaluate"):
            book.announce(stated, training=name != "configure_evaluate")
            if name == "configure_fit":
                book.steered, self._last_step = True, "legacy"
        elif name in ("evaluate", "evaluate_fn") and stated == 0:
            book.enter(stated)

    def _see_results(self, results: Any) -> None:
        models = [legacy_model(result) for _, result in results] if isinstance(results, list) else []
        if self.book.current and models and all(model == models[0] for model in models):
            self.book.current.add_secure_mean(models[0], len(models))

    def _see_aggregate(self, name: str, strategy: Any, result: Any) -> None:
        model = result[0] if isinstance(result, tuple) and result else None
        # A loop of the app's own may do anything with the aggregate, so there only the next message tells.
        if self.book.replies_are_models is not None or model is None or self._last_step is None:
            return
        if all(getattr(type(layer), name, layer).__module__.startswith("flwr.") for layer in layers(strategy)):
            self.book.replies_are_models = True  # Flower's own strategies take nothing else.
        elif isinstance(model, ArrayRecord):
            self.book.see_next_model({key: array.data for key, array in model.items()})
        else:
            self.book.see_next_model(legacy_model(SimpleNamespace(parameters=model)))

    def _meet(self, strategy: Any) -> None:
        self.saw_strategy, found, ledger = True, layers(strategy), self.book.ledger
        keys = [key for layer in found if isinstance(key := getattr(layer, "weighted_by_key", None), str)]
        self.book.weight_keys = (*keys, *WEIGHT_KEYS)
        for layer in found:
            if any(names_dp(kind.__name__) for kind in type(layer).__mro__):
                self.book.notice_privacy(f"its strategy {type(layer).__name__}")
            attributes = getattr(layer, "__dict__", {}).items()
            self.book.look_for_privacy({name: value for name, value in attributes if isinstance(value, int | float)})
        if ledger.run.strategy is None:
            name = "(".join(type(layer).__name__ for layer in found) + ")" * (len(found) - 1)
            ledger.run = ledger.run.model_copy(update={"strategy": values.text(name)})

    def _after(self, name: str, stated: object, result: Any) -> None:
        book = self.book
        if name in ("configure_train", "configure_fit", "configure_evaluate", "initialize_parameters"):
            if self.on_instructions and isinstance(result, list):
                self.on_instructions(result)
            if name == "configure_evaluate" and self._last_step == "legacy" and not result:
                book.announced = False
                book.finish()
            return
        if name in ("evaluate", "evaluate_fn"):
            book.add_metrics("central", _metrics(result, with_loss=True), stated, again=True)
        else:
            book.steered, book.announced = True, False
            evaluating = name == "aggregate_evaluate"
            book.add_metrics("evaluate" if evaluating else "train", _metrics(result, with_loss=evaluating))
        if book.current and book.current.unsaved:
            book.current.ended = monotonic()
        last_step = "aggregate_evaluate" if self._last_step == "legacy" else self._last_step
        if name == last_step or (name == "evaluate" and stated == 0):
            book.finish()
        elif last_step is None:
            book.checkpoint()

    def start(
        self, own_loop: bool, strategy: Any, method: Callable[..., Any], /, *arguments: Any, **keywords: Any
    ) -> Any:
        """Run a Message API strategy from start to end, in Flower's loop or in its `own_loop`."""
        evaluations = []

        def watched(evaluate_fn: Callable[..., Any]) -> Callable[..., Any]:
            evaluations.append(evaluate_fn)
            return lambda *given, **named: self.step("evaluate_fn", strategy, evaluate_fn, *given, **named)

        arguments, keywords = with_argument(method, "evaluate_fn", watched, arguments, keywords)
        self.guard(self._meet, strategy)
        self.guard(self.book.restart)
        with self._loop(None if own_loop else "evaluate_fn" if evaluations else "aggregate_evaluate"):
            result = method(*arguments, **keywords)
        if own_loop:
            self.guard(self._read_result, result)
        return result

    @contextmanager
    def _loop(self, last_step: str | None) -> Iterator[None]:
        before, self._last_step, self.book.steered = self._last_step, last_step, last_step is not None
        try:
            yield
        finally:
            self._last_step, self.book.steered, self.book.announced = before, False, False

    def _read_result(self, result: Any) -> None:
        """A loop of the app's own may compute metrics where no hook sees them."""
        for group, attribute in _RESULT_GROUPS.items():
            for number, metrics in getattr(result, attribute, {}).items():
                self.book.add_metrics(group, metrics, number, again=True)
        self.book.checkpoint()

    def history(self, group: str, server_round: object, loss: Any = None, metrics: Any = None) -> None:
        """Note what a legacy server or workflow writes into its History."""
        self.guard(self.book.add_metrics, group, _metrics((loss, metrics), with_loss=True), server_round, again=True)


def _metrics(result: Any, *, with_loss: bool) -> Mapping[Any, Any]:
    """The metrics in what a strategy returned: they stand alone, or second in a pair whose first may be the loss."""
    first, metrics = result if isinstance(result, tuple) and len(result) == 2 else (None, result)
    metrics = metrics if isinstance(metrics, Mapping) else {}
    return {**metrics, "loss": first} if with_loss and first is not None else metrics
