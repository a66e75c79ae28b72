"""Patches that undo themselves."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial, update_wrapper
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


class Shared:
    """A patch that several users hold at once, and let go of in any order."""

    def __init__(self, patch: Callable[[], AbstractContextManager[object]]) -> None:
        self._patch, self._users, self._lock, self._stack = patch, 0, threading.RLock(), ExitStack()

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
