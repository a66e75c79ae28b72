"""Noticing that the app imports torch in the middle of a call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from itertools import dropwhile
from types import ModuleType
from typing import Any

from tracekit_flower.recorder.client.notes import guarded


class _Finder:
    def __init__(self, name: str, then: Callable[[], None]) -> None:
        self.name, self.then = name, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        later: list[Any] = list(dropwhile(lambda finder: finder is not self, sys.meta_path))[1:]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: ModuleSpec | None = next(filter(None, specs), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader

        def exec_module(module: ModuleType) -> None:
            del loader.exec_module
            loader.exec_module(module)
            self.then()

        with guarded(f"wait for {name}"):
            loader.exec_module = exec_module
        return spec


@contextmanager
def after_import(name: str, then: Callable[[], None]) -> Iterator[None]:
    """Call `then` as soon as the module `name` has been imported."""
    finder = _Finder(name, then)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        # A new list, because another thread may be going through the old one.
        sys.meta_path = [other for other in sys.meta_path if other is not finder]
