"""Intercepting writes with Python's audit hooks, on systems without seccomp notifications."""

import os
import sys
import threading
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from tracekit_flower.confinement.rules import Action, Rules, action_of_open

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
_installed = False


def confine(rules: Rules) -> None:
    """Judge this process's writes from now on, and those of its forks: Python's own, SQLite's, torch's and h5py's."""
    global _installed
    if _installed:
        return
    _installed = True
    thread = threading.local()

    def check(action: Action, name: Any, folder: int | None = None) -> None:
        if not isinstance(name, str | bytes | os.PathLike) or getattr(thread, "judging", False):  # The rules write too.
            return
        path = Path(os.fsdecode(name))
        if folder not in (None, -1):
            path = Path(f"/dev/fd/{folder}") / path
        if action is not Action.REMOVE and str(path) in ("/dev/stdout", "/dev/stderr"):
            return
        thread.judging = True
        try:
            error = rules.judge(action, path.absolute())
        finally:
            thread.judging = False
        if error:
            raise OSError(error, os.strerror(error), str(path))

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            name, _, flags = arguments
            if not isinstance(name, int) and (action := action_of_open(name, flags)):
                check(action, name)
        elif event == "sqlite3.connect":
            name = os.fsdecode(arguments[0])
            address = urlsplit(name if name.startswith("file:") else "")
            if name not in ("", ":memory:") and not any(mode in address.query for mode in ("mode=ro", "mode=memory")):
                check(Action.WRITE, unquote(address.path) or name)
        elif event in _EVENTS:
            for action, path, folder in _EVENTS[event]:
                check(action, arguments[path], None if folder is None else arguments[folder])

    sys.addaudithook(on_event)
    _watch_libraries(check)


def _watch_libraries(check: Callable[[Action, Any], None]) -> None:
    """Check `h5py.File` and `torch.save`, which open their files in C, and are how apps save their models."""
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
