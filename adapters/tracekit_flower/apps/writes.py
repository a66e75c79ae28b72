"""Keeping an app's writes from following a mirror's links back to the user's files."""

import builtins
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import IO, Any
from unittest.mock import patch
from weakref import WeakSet

_written: WeakSet[IO[Any]] = WeakSet()


@contextmanager
def copy_on_write(top: Path) -> Iterator[None]:
    """Before a link under `top` is opened for writing, put a file of its own in its place."""
    prefix = f"{top}{os.sep}"
    open_file, open_descriptor, truncate = io.open, os.open, os.truncate

    def detach(file: Any, keep: bool) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = Path(os.fsdecode(file))
        if not (path.is_symlink() and f"{path.parent.resolve()}{os.sep}".startswith(prefix)):
            return
        target = path.resolve()
        if str(target).startswith(prefix) or not target.is_file():
            return
        spare = path.with_name(f".{path.name}.{os.getpid()}")
        if keep:
            shutil.copyfile(target, spare)
        else:
            spare.touch()
        spare.replace(path)

    @wraps(open_file)
    def guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if {"w", "a", "+"} & set(mode):
            detach(file, keep="w" not in mode)
            _written.add(opened := open_file(file, mode, *args, **kwargs))
            return opened
        return open_file(file, mode, *args, **kwargs)

    @wraps(open_descriptor)
    def guarded_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_EXCL:
            detach(path, keep=not flags & os.O_TRUNC)
        return open_descriptor(path, flags, *args, **kwargs)

    def guarded_truncate(path: Any, length: int) -> None:
        detach(path, keep=True)
        truncate(path, length)

    def guarded_save(save: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(save)
        def saving(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            detach(f, keep=False)
            return save(obj, f, *args, **kwargs)

        return saving

    with ExitStack() as stack:
        stack.callback(_flush)
        stack.enter_context(_opening_with(guarded_open))
        stack.enter_context(patch.object(os, "open", partial(guarded_descriptor)))
        stack.enter_context(patch.object(os, "truncate", guarded_truncate))
        if torch := sys.modules.get("torch"):
            stack.enter_context(patch.object(torch, "save", guarded_save(torch.save)))
        yield


def _flush() -> None:
    """Files are collected before the workers end, and an app may keep its log open until then."""
    for file in list(_written):
        with suppress(OSError, ValueError):  # It is closed, or the app will meet the error itself.
            file.flush()


@contextmanager
def no_appending(folder: Path) -> Iterator[None]:
    """Drop the text that the code in `folder` appends to files, so that a rehearsal leaves no lines in its logs."""
    open_file = io.open

    @wraps(open_file)
    def dropping_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode in ("a", "at"):
            caller = sys._getframe(1)
            while caller.f_back and caller.f_globals.get("__name__", "").startswith("pathlib"):
                caller = caller.f_back
            if Path(caller.f_code.co_filename).is_relative_to(folder):
                file = os.devnull
        return open_file(file, mode, *args, **kwargs)

    with _opening_with(dropping_open):
        yield


@contextmanager
def _opening_with(function: Callable[..., Any]) -> Iterator[None]:
    # Like the built-in, a partial does not become a method when a library stores it on a class.
    opener = wraps(function)(partial(function))
    with patch.object(builtins, "open", opener), patch.object(io, "open", opener):
        yield
