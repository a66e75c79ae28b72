"""Errors that a user can put right, and the check that turns a wrong call into one.

The CLI prints these as one message, with no traceback.
"""

import inspect
import numbers
import os
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import wraps
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin

P = ParamSpec("P")
R = TypeVar("R")
_NOUNS: dict[Any, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a string",
    os.PathLike: "a path",
    Sequence: "a list",
    Iterable: "a list",
    Mapping: "a dict",
    Callable: "a function",
}


class TracekitError(Exception):
    """Something is wrong with the call or its input. The message says what, where, and what to do."""


class InvalidTraceError(TracekitError):
    """The file is damaged, is not a trace, or breaks a rule of the format."""


class ReplayError(TracekitError):
    """A run started and could not be finished as planned."""


def public(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `TracekitError` for a wrong call, and in place of an `OSError`.

    A call is wrong if an argument is unknown, is missing, or does not fit its annotation. That is checked before the
    call, so a `TypeError` from inside stays the bug that it is. For `**keywords`, call `check_keywords`.
    """

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        _check_call(function, args, kwargs)
        try:
            return function(*args, **kwargs)
        except BrokenPipeError:
            raise  # The reader of our output has gone, which is no mistake.
        except OSError as error:
            raise TracekitError(os_message(error)) from error

    return checked


def os_message(error: OSError) -> str:
    """What the system refused, and for which file."""
    return f"{error.filename}: {error.strerror}." if error.filename else str(error)


def check_keywords(function: str, given: Iterable[str], known: Collection[str]) -> None:
    """Refuse any of the keywords `given` to `function` that is not `known`, and name the nearest that is."""
    for name in given:
        if name not in known:
            from difflib import get_close_matches

            nearest = get_close_matches(name, list(known), 1)
            advice = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes {', '.join(known)}."
            raise TracekitError(f"{function}() has no argument {name!r}. {advice}")


def check_type(name: str, value: Any, annotation: Any) -> None:
    """Refuse a `value` that does not fit `annotation`. Numbers and arrays from numpy fit as Python's own do."""
    if not _fits(value, annotation):
        raise TracekitError(f"{name} must be {_described(annotation)}, not {reprlib.repr(value)}.")


def _check_call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    signature = inspect.signature(function)
    name = function.__qualname__.removesuffix(".__init__")
    parameters = signature.parameters
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        check_keywords(name, kwargs, [each for each in parameters if each != "self"])
    try:
        arguments = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TracekitError(f"{name}(): {error}. See help({name}).") from None
    for key, value in arguments.items():
        parameter = parameters[key]
        if parameter.kind is not parameter.VAR_KEYWORD and parameter.annotation is not parameter.empty:
            for each in value if parameter.kind is parameter.VAR_POSITIONAL else [value]:
                check_type(f"{name}(): {key}", each, parameter.annotation)


def _fits(value: Any, annotation: Any) -> bool:
    if get_origin(annotation) in (Union, UnionType):
        return any(_fits(value, each) for each in get_args(annotation))
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind is Any or not isinstance(kind, type):
        return True
    if kind is bool:
        return isinstance(value, numbers.Integral) or getattr(value, "dtype", None) == "bool"
    if kind in (int, float):
        return isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    if kind in (Sequence, Iterable):
        if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
            return False
        # Anything else may be long to go through, or good for one pass only.
        items = value if parts and isinstance(value, list | tuple | set) else ()
        return all(_fits(each, parts[0]) for each in {type(item): item for item in items}.values())
    if kind is tuple and parts and ... not in parts:
        return isinstance(value, tuple | list) and len(value) == len(parts) and all(map(_fits, value, parts))
    return isinstance(value, kind)


def _described(annotation: Any) -> str:
    nouns = []
    is_union = get_origin(annotation) in (Union, UnionType)
    for each in get_args(annotation) if is_union else [annotation]:
        kind, parts = get_origin(each) or each, get_args(each)
        if kind in (Sequence, Iterable) and parts:
            nouns.append(f"a list (each item {_described(parts[0])})")
        elif kind is not NoneType:
            nouns.append(_NOUNS.get(kind, f"a {getattr(kind, '__name__', kind)}"))
    if "a path" in nouns:
        nouns = [noun for noun in nouns if noun != "a string"]
    return " or ".join(nouns)
