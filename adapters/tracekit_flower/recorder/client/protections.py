"""Whether an app uses secure aggregation or differential privacy, which a report would bypass."""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from tracekit_flower import compat
from tracekit_flower.recorder.dp_settings import dp_setting

OPACUS = "Opacus"
_MAX_REACH = 1000


@functools.lru_cache(maxsize=1024)
def protection_of(module: str | None) -> str | None:
    return OPACUS if _package(module) == "opacus" else compat.protection_of(str(module))


def on_stack() -> str | None:
    """The mechanism of a mod or an optimizer that is running now, however the app has wrapped it."""
    return next(filter(None, (protection_of(frame.f_globals.get("__name__")) for frame in compat.frames())), None)


def in_app(owners: Iterable[Any]) -> str | None:
    """The mechanism of one of Flower's mods on any function of a ClientApp, or of its wrapper around a client."""
    for part in _parts(owners):
        # An app's own mod may call one of Flower's.
        items = filter(callable, (part, *_used_by(part))) if inspect.isfunction(part) else part.__mro__
        for item in items:
            if found := compat.protection_of(str(getattr(item, "__module__", ""))):
                return found
    return None


def in_settings(*tables: Mapping[str, Any]) -> str | None:
    """Describes a setting of differential privacy in configs, or in the content of messages."""
    key = next(filter(None, map(dp_setting, tables)), None)
    return None if key is None else f"differential privacy, to judge by its setting {key!r:.100}"


def may_use_opacus(owners: Iterable[Any]) -> bool:
    """Whether Opacus is loaded, or the app's own code would import it when it runs."""
    if "opacus" in sys.modules:
        return True
    pending = [part for part in _parts(owners) if _package(part.__module__) != "flwr"]
    packages = {_package(part.__module__) for part in pending}
    seen: set[int] = set()
    while pending and len(seen) < _MAX_REACH:
        item = pending.pop()
        module = item.__name__ if inspect.ismodule(item) else item.__module__
        if id(item) in seen or not (_package(module) in packages or _is_local(module)):
            continue
        seen.add(id(item))
        if not inspect.isfunction(item):
            members = [*vars(item).values(), *getattr(item, "__bases__", ())]
        elif "opacus" in map(_package, _names_in(item.__code__)):
            return True
        else:
            members = _used_by(item)
        pending += [one for one in members if inspect.isfunction(one) or inspect.isclass(one) or inspect.ismodule(one)]
    return False


def _is_local(module: str) -> bool:
    """Whether a module is neither Python's, nor an installed library's, nor ours."""
    file = getattr(sys.modules.get(module), "__file__", None) or sys.prefix
    return not file.startswith((sys.prefix, sys.base_prefix)) and not module.startswith(str(__package__))


def _package(module: Any) -> str:
    return str(module).partition(".")[0]


def _parts(owners: Iterable[Any]) -> Iterator[Any]:
    """The functions, and the classes of the objects, that make up apps and clients."""
    pending, seen = list(owners), set()
    while pending:
        item = pending.pop()
        if item is None or id(item) in seen:
            continue
        seen.add(id(item))
        if (contents := compat.contents_of(item)) is not None:
            pending += contents
        elif isinstance(item, functools.partial):
            pending.append(item.func)
        elif inspect.ismethod(item):
            pending += [item.__self__, item.__func__]
        elif inspect.isfunction(item):
            # Flower keeps a function's own mods only in the closures that it builds around it.
            if _package(item.__module__) == "flwr":
                pending += filter(callable, _enclosed_by(item))
            yield item
        else:
            yield item if inspect.isclass(item) else type(item)


def _enclosed_by(function: Any) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _used_by(function: Any) -> list[Any]:
    return [*_enclosed_by(function), *map(function.__globals__.get, _names_in(function.__code__))]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
