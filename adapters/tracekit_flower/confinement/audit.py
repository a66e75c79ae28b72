"""The writes that Python itself can see, for systems whose kernel cannot hold them up."""

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tracekit_flower.confinement.rules import Action, Rules, opening

# What each of Python's audit events does to a path, with the places of that path and of its folder's descriptor.
_EVENTS: dict[str, list[tuple[Action, int, int | None]]] = {
    "os.chmod": [(Action.CHANGE, 0, 2)],
    "os.chown": [(Action.CHANGE, 0, 3)],
    "os.link": [(Action.LINK, 0, 2), (Action.CREATE, 1, 3)],
    "os.mkdir": [(Action.CREATE, 0, 2)],
    "os.remove": [(Action.REMOVE, 0, 1)],
    "os.removexattr": [(Action.CHANGE, 0, None)],
    "os.rename": [(Action.REMOVE, 0, 2), (Action.REPLACE, 1, 3)],
    "os.rmdir": [(Action.REMOVE, 0, 1)],
    "os.setxattr": [(Action.CHANGE, 0, None)],
    "os.symlink": [(Action.CREATE, 1, 2)],
    "os.truncate": [(Action.CHANGE, 0, None)],
    "os.utime": [(Action.CHANGE, 0, 3)],
    "shutil.rmtree": [(Action.CHANGE, 0, 1)],
}
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_installed = False


def confine(rules: Rules) -> None:
    """Judge this process's writes from now on, and those of its forks: Python's own, SQLite's, torch's and h5py's."""
    global _installed
    if _installed:
        return
    _installed, judging = True, threading.local()

    def check(action: Action, name: Any, folder: int | None = None) -> None:
        if not isinstance(name, str | bytes | os.PathLike) or vars(judging):  # The rules write too.
            return
        path = Path(os.fsdecode(name))
        if folder not in (None, -1):
            path = Path(f"/dev/fd/{folder}") / path
        if action is not Action.REMOVE and str(path) in ("/dev/stdout", "/dev/stderr"):
            return
        judging.now = True
        try:
            error = rules.judge(action, path.absolute())
        finally:
            del judging.now
        if error:
            raise OSError(error, os.strerror(error), str(path))

    def hear(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            name, _, flags = arguments
            if flags & _WRITING and not flags & os.O_DIRECTORY and not isinstance(name, int):
                check(opening(name, flags), name)
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            address = urlsplit(name if name.startswith("file:") else "")
            if name not in ("", ":memory:") and not any(mode in address.query for mode in ("mode=ro", "mode=memory")):
                check(Action.WRITE, unquote(address.path) or name)
        elif event in _EVENTS:
            for action, path, folder in _EVENTS[event]:
                check(action, arguments[path], None if folder is None else arguments[folder])

    sys.addaudithook(hear)
    _watch_libraries(check)


def _watch_libraries(check: Callable[[Action, Any], None]) -> None:
    """These two open their files in C, and are how apps save their models."""
    import h5py

    open_file = h5py.File.__init__

    @wraps(open_file)
    def checked_open(file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        if mode != "r":
            check(Action.WRITE, name)
        open_file(file, name, mode, *args, **kwargs)

    h5py.File.__init__ = checked_open
    if torch := sys.modules.get("torch"):
        save = torch.save

        @wraps(save)
        def checked_save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> Any:
            check(Action.OVERWRITE, f)
            return save(obj, f, *args, **kwargs)

        vars(torch)["save"] = checked_save
