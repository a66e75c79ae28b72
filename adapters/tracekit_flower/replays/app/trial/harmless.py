"""Keeping what a trial trains out of the user's files and logs."""

import builtins
import io
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any

from tracekit.patches import patched
from tracekit_flower.replays.app.rehearsal import no_appending


def silence() -> None:
    """Drop all that this process prints from now on. The losses of a trial mean nothing."""
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)


@contextmanager
def no_lasting_writes(folder: Path, diverted: Sequence[Path]) -> Iterator[None]:
    """Drop what the code in `folder` appends to files, and what Python and PyTorch write to the `diverted` paths.

    The sandbox refuses any other write to those.
    """

    def is_diverted(file: Any) -> bool:
        return isinstance(file, str | os.PathLike) and any(map(Path(file).resolve().is_relative_to, diverted))

    def dropping_open(open_file: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if mode[0] in "wax" and is_diverted(file):
            return open_file(os.devnull, mode.replace("x", "w"), *args, **kwargs)
        return open_file(file, mode, *args, **kwargs)

    def dropping_save(save: Callable[..., None], value: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not is_diverted(f):
            save(value, f, *args, **kwargs)

    def dropping_mkdir(make: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if not is_diverted(path):
            make(path, *args, **kwargs)

    with ExitStack() as stack:
        if diverted:
            opener = wraps(io.open)(partial(dropping_open, io.open))
            stack.enter_context(patched(builtins, "open", opener))
            stack.enter_context(patched(io, "open", opener))
            stack.enter_context(patched(os, "mkdir", partial(dropping_mkdir, os.mkdir)))
            if torch := sys.modules.get("torch"):
                stack.enter_context(patched(torch, "save", partial(dropping_save, torch.save)))
        stack.enter_context(no_appending(folder))
        yield
