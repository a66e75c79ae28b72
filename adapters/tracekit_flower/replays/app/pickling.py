"""Sending a rehearsal's data to a DataLoader's spawned workers.

A client's samples are objects of the rehearsal's import of the app. Pickle names a class or a function, and refuses one
that is not the very object that its name has now. A spawned worker imports the app anew, so there the name is enough.
"""

import sys
from contextlib import AbstractContextManager
from multiprocessing.reduction import ForkingPickler
from pkgutil import resolve_name
from types import FunctionType
from typing import Any

from tracekit.patches import patched


def pickled_by_name(packages: frozenset[str]) -> AbstractContextManager[None]:
    """Let multiprocessing send the classes and functions of any import of the app, whose `packages` these are."""

    def reduce(pickler: ForkingPickler, thing: Any) -> Any:
        if not isinstance(thing, type | FunctionType) or "<" in thing.__qualname__:
            return NotImplemented
        module = thing.__module__ or ""
        if module.partition(".")[0] not in packages or module in sys.stdlib_module_names:
            return NotImplemented
        return resolve_name, (f"{module}:{thing.__qualname__}",)

    return patched(ForkingPickler, "reducer_override", reduce)
