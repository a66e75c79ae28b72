"""Patches that undo themselves."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, update_wrapper
from importlib.machinery import ModuleSpec
from itertools import dropwhile
from types import ModuleType
from typing import Any

Hook = Callable[..., Any]
"""Called in a method's place, with the instance, the method, and the method's arguments."""


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute of a class or an instance for the length of the block."""
    had_one, before = name in vars(owner), vars(owner).get(name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if had_one:
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def intercepted(base: type, hooks: Mapping[str, Hook]) -> AbstractContextManager[None]:
    """Hook methods of `base`'s instances, whichever subclass defines them and whenever it was written.

    The hook is on the look-up. So it does not fire again for `super()`, and no instance is changed.
    """
    own: Any = vars(base).get("__getattribute__")

    def look_up(instance: object, name: str) -> Any:
        # A base class may be hooked later than this one.
        found = own(instance, name) if own else super(base, instance).__getattribute__(name)  # type: ignore[arg-type]
        if name in hooks and callable(found):
            return update_wrapper(partial(hooks[name], instance, found), found, updated=())
        return found

    return patched(base, "__getattribute__", look_up)


@contextmanager
def after_import(name: str, then: Callable[[], None], on_fault: Callable[[Exception], None]) -> Iterator[None]:
    """Call `then` as soon as the module `name` has been imported, or `on_fault` if its loader cannot be hooked."""

    class ImportHook:
        def find_spec(self, wanted: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
            if wanted != name:
                return None
            later = list(dropwhile(lambda finder: finder is not self, sys.meta_path))[1:]
            specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
            if spec is None or spec.loader is None:
                return spec
            loader: Any = spec.loader

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                then()

            try:
                loader.exec_module = exec_module
            except Exception as error:
                on_fault(error)
            return spec

    ours = ImportHook()
    sys.meta_path.insert(0, ours)
    try:
        yield
    finally:
        # A new list, because another thread may be going through the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not ours]


class Shared:
    """A patch that several users hold at once, and let go of in any order."""

    def __init__(self, patch: Callable[[], AbstractContextManager[object]]) -> None:
        self._patch = patch
        self._users = 0
        self._lock = threading.RLock()
        self._stack = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._stack.enter_context(self._patch())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._stack.close()
