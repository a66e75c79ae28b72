"""Putting another of Flower's strategies in the place of an app's own."""

import copy
import inspect
from collections.abc import Callable
from typing import Any

from tracekit.errors import ReplayError
from tracekit_flower.replaying.strategies import StrategyChoice

# What the app says about who takes part, how records are named and how results are reported. Settings of the
# algorithm itself, such as a server's learning rate, mean something else to another algorithm.
_KEPT = ("fraction_", "min_", "on_", "accept_failures", "initial_parameters", "evaluate_fn")
_KEPT_ENDINGS = ("_key", "_aggr_fn", "_aggregation_fn")
# A subclass that changes only these can be replaced without loss.
_HARMLESS = {"__init__", "__repr__", "__str__", "summary"}


def swapped(own: Any, choice: StrategyChoice, legacy: bool, parameters: Callable[[], Any] | None = None) -> Any:
    """The chosen strategy with the settings of `own`. `parameters` fetches the initial model, if that is needed."""
    if lost := _own_code(own):
        raise ReplayError(
            f"--strategy {choice} would replace the app's own strategy {type(own).__name__}, and lose its {lost}. "
            "Change the strategy in the app's code instead, or leave out --strategy."
        )
    if "strategy" in inspect.signature(type(own)).parameters:  # Differential privacy, around the real strategy.
        wrapper = copy.copy(own)
        wrapper.strategy = swapped(own.strategy, choice, legacy, parameters)
        return wrapper
    kept = {name: value for name, value in vars(own).items() if name.startswith(_KEPT) or name.endswith(_KEPT_ENDINGS)}
    if parameters and kept.get("initial_parameters") is None:
        kept["initial_parameters"] = parameters()
    return choice.build(legacy, **kept)


def _own_code(strategy: Any) -> str:
    kinds = [
        kind for kind in type(strategy).__mro__ if kind.__module__.partition(".")[0] not in ("flwr", "abc", "builtins")
    ]
    methods = [
        name for kind in kinds for name, value in vars(kind).items() if callable(value) and name not in _HARMLESS
    ]
    methods += [name for name in vars(strategy) if callable(getattr(type(strategy), name, None))]
    return ", ".join(dict.fromkeys(methods))
