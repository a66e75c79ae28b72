"""Flower's built-in strategies by name, as in `--strategy fedprox:mu=0.1`, and putting one in an app's place."""

import copy
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from flwr.app import Message
from pydantic import TypeAdapter, ValidationError

from tracekit.errors import ReplayError, TracekitError
from tracekit.wording import counted, squeezed

log = logging.getLogger("tracekit")
_ALIASES = {"mu": "proximal_mu"}
_PLAIN_TYPES = (bool, int, float, str)
_ABSTRACT = ("Strategy", "Result", "FedOpt")
# What the app says about who takes part, how records are named and how results are reported. Settings of the
# algorithm itself, such as a server's learning rate, mean something else to another algorithm.
_KEPT = ("fraction_", "min_", "on_", "accept_failures", "initial_parameters", "evaluate_fn")
_KEPT_ENDINGS = ("_key", "_aggr_fn", "_aggregation_fn")
# A subclass that changes only these can be replaced without loss.
_HARMLESS = {"__init__", "__repr__", "__str__", "summary"}


def _classes(legacy: bool) -> dict[str, type]:
    module = import_module("flwr.server.strategy" if legacy else "flwr.serverapp.strategy")
    found = {name.lower(): getattr(module, name) for name in module.__all__ if name not in _ABSTRACT}
    # The differential-privacy classes wrap another strategy; they are not one to choose on its own.
    return {name: cls for name, cls in found.items() if "strategy" not in inspect.signature(cls).parameters}


@dataclass(frozen=True)
class StrategyChoice:
    """A strategy's lower-case name, and its options as they were typed."""

    name: str
    options: Mapping[str, str]

    def __str__(self) -> str:
        options = ",".join(f"{key}={value}" for key, value in self.options.items())
        return f"{self.name}:{options}" if options else self.name

    @property
    def proximal_mu(self) -> float:
        """The weight of the proximal term that clients must add to their loss."""
        return float(self.options.get("proximal_mu", 0.0))

    def build(self, legacy: bool = False, **kept: Any) -> Any:
        """The strategy, with those of the `kept` settings that it takes."""
        classes = _classes(legacy)
        if self.name not in classes:
            api = "legacy API" if legacy else "Message API"
            raise TracekitError(f"Flower's {api} has no strategy {self.name!r}. Choose from: {', '.join(classes)}.")
        parameters = inspect.signature(classes[self.name]).parameters
        arguments = {key: value for key, value in kept.items() if key in parameters}
        arguments.update({key: self.typed(key, parameters) for key in self.options})
        for key in parameters.keys() - arguments.keys():
            if parameters[key].default is inspect.Parameter.empty and parameters[key].annotation in _PLAIN_TYPES:
                raise TracekitError(f"{self.name} needs a value for {key}, as in --strategy {self.name}:{key}=VALUE.")
        try:
            strategy = classes[self.name](**arguments)
        except (TypeError, ValueError) as error:
            raise TracekitError(f"Flower cannot make the strategy {self}: {error}") from error
        if not legacy:
            strategy.aggregate_train = _warning_of_skips(strategy.aggregate_train, self.name)
        return strategy

    def typed(self, key: str, parameters: Mapping[str, inspect.Parameter]) -> Any:
        """The value of the option `key`, for a class that has these `parameters`."""
        types = {name: parameter.annotation for name, parameter in parameters.items()}
        usable = [name for name, kind in types.items() if any(kind in (plain, plain | None) for plain in _PLAIN_TYPES)]
        # Who takes part is the plan's business, so a strategy's own sampling options would be ignored.
        usable = [name for name in usable if not name.startswith(("fraction_", "min_"))]
        if key not in usable:
            raise TracekitError(
                f"{self.name} has no option {key!r} to set. Its options: {', '.join(usable) or 'none'}."
            )
        try:
            return TypeAdapter(types[key]).validate_python(self.options[key])
        except ValidationError as error:
            raise TracekitError(f"In the strategy {self}, {key}: {error.errors()[0]['msg']}.") from error


def _warning_of_skips(aggregate: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`aggregate`, with a warning if it skips a round. Bulyan does, and says so only in Flower's hidden log."""
    told = False

    def aggregate_train(server_round: int, replies: Iterable[Message]) -> Any:
        nonlocal told
        replies = list(replies)
        arrays, metrics = aggregate(server_round, replies)
        trained = sum(not reply.has_error() for reply in replies)
        if arrays is None and trained and not told:
            told = True
            few = counted(trained, "client")
            log.warning("%s leaves the model as it is in rounds such as %s, with only %s.", name, server_round, few)
        return arrays, metrics

    return aggregate_train


def parse_strategy(text: str) -> StrategyChoice:
    """Read `NAME` or `NAME:KEY=VALUE,KEY=VALUE`."""
    name, _, rest = text.partition(":")
    options = {}
    for pair in filter(str.strip, rest.split(",")):
        key, equals, value = pair.partition("=")
        if not equals:
            raise TracekitError(f"In the strategy {text!r}, {pair!r} is not KEY=VALUE. Write it as in fedprox:mu=0.1.")
        key = key.strip().lower().replace("-", "_")
        options[_ALIASES.get(key, key)] = value.strip()
    choice = StrategyChoice(name.strip().lower().replace("-", "").replace("_", ""), options)
    names = {**_classes(legacy=False), **_classes(legacy=True)}
    if choice.name not in names:
        raise TracekitError(f"Flower has no strategy {name.strip()!r}. Choose from: {', '.join(names)}.")
    if choice.name == "fedprox":
        try:
            usable = 0 <= float(options.get("proximal_mu", "")) < float("inf")
        except ValueError:
            usable = False
        if not usable:
            raise TracekitError("fedprox needs a weight of 0 or more for its proximal term, as in fedprox:mu=0.1.")
    return choice


def recorded_choice(strategy: str | None, config: Mapping[str, Any]) -> StrategyChoice | None:
    """A trace's strategy, if it is one of Flower's and the trace's run `config` has all of its options."""
    name, options = _recorded(_innermost(strategy or ""), config)
    if options is None or None in options.values() or name.startswith("fedxgb"):
        return None
    try:
        choice = parse_strategy(str(StrategyChoice(name, {key: str(value) for key, value in options.items()})))
        for key in options:
            choice.typed(key, inspect.signature(_classes(legacy=False)[name]).parameters)
    except TracekitError:
        return None
    return choice


def how_to_replay(strategy: str, config: Mapping[str, Any], flag: str | None = None) -> str:
    """A sentence on how to get a trace's strategy into a replay, by its run `config` unless its `flag` is known."""
    name, options = _recorded(strategy, config)
    if flag:
        return f"To replay what was recorded, pass --strategy {flag}."
    if options is None or name.startswith("fedxgb"):
        return "To replay what was recorded, use --app with the app that has that strategy."
    choice = StrategyChoice(name, {key: "VALUE" if value is None else str(value) for key, value in options.items()})
    lacking = " The trace does not have those values." if None in options.values() else ""
    return f"To replay what was recorded, pass --strategy {choice}.{lacking}"


def swapped_name(own: str | None, choice: StrategyChoice) -> str:
    """What a trace will call the app's strategy `own` once `choice` is in its place."""
    name = (_classes(legacy=True) | _classes(legacy=False))[choice.name].__name__
    wrappers = (own or "").split("(")[:-1]
    return "(".join([*wrappers, name]) + ")" * len(wrappers)


def _innermost(strategy: str) -> str:
    return strategy.rstrip(")").rpartition("(")[2]


def _recorded(strategy: str, config: Mapping[str, Any]) -> tuple[str, dict[str, Any] | None]:
    """A strategy's name for `--strategy` and, if it is Flower's, its numeric options: from `config`, or else None."""
    name = squeezed(strategy)
    kind = _classes(legacy=False).get(name)
    if kind is None:
        return name, None
    options: dict[str, Any] = {}
    for key, parameter in inspect.signature(kind).parameters.items():
        if parameter.annotation in (int, float) and not key.startswith(_KEPT):
            names = [key, *(alias for alias, full in _ALIASES.items() if full == key)]
            # A name as short as `beta` or `mu` may be anything's, unless the strategy's name is with it.
            spellings = {squeezed(f"{table}{each}") for each in names for table in (name, f"{name}.", "strategy.")}
            spellings |= {squeezed(key)} if "_" in key else set()
            values = {value for given, value in config.items() if squeezed(given) in spellings}
            options[key] = values.pop() if len(values) == 1 else None
    return name, options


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
    """The names of the methods of `strategy` that the app wrote."""
    kinds = [
        kind for kind in type(strategy).__mro__ if kind.__module__.partition(".")[0] not in ("flwr", "abc", "builtins")
    ]
    methods = [
        name for kind in kinds for name, value in vars(kind).items() if callable(value) and name not in _HARMLESS
    ]
    methods += [name for name in vars(strategy) if callable(getattr(type(strategy), name, None))]
    return ", ".join(dict.fromkeys(methods))
