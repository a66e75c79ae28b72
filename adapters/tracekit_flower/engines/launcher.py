"""Starts Flower's programs so that all that they start stays in their process group, and so ends with it.

Left alone, a SuperLink puts its helper in a session of its own, and `flwr run` starts a local SuperLink that outlives
the command and keeps its first working directory.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit_flower import compat

_start_process: Any = subprocess.Popen.__init__


def flower_command(program: str, *arguments: str) -> list[str]:
    """The command that runs one of Flower's programs on this Python."""
    return [sys.executable, "-P", "-m", "tracekit_flower.engines.launcher", _find(program), *arguments]


def flower_environment(variables: Mapping[str, str]) -> dict[str, str]:
    """`variables`, with a PATH on which Flower's programs find each other, and with their output unbuffered."""
    path = os.pathsep.join([str(Path(_find("flwr")).parent), variables.get("PATH", "")])
    return {**variables, "PATH": path, "PYTHONUNBUFFERED": "1"}


def _find(program: str) -> str:
    """The program's file. That of this Python's own Flower comes before any on PATH."""
    folders = [str(Path(sys.executable).parent), sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))]
    found = shutil.which(program, path=os.pathsep.join([*folders, *os.get_exec_path()]))
    if found is None:
        raise TracekitError(f"{program} is not in {folders[0]}. Install flwr into this Python environment.")
    return found


def _start_attached(process: Any, args: Any, *rest: Any, start_new_session: bool = False, **options: Any) -> None:
    if isinstance(args, list) and args[:1] == ["flower-superlink"]:
        if "--database" in args:  # On a shared one, two SuperLinks would take each other's runs.
            position = args.index("--database")
            args = args[:position] + args[position + 2 :]
        args = flower_command(*args)
    _start_process(process, args, *rest, **options)


if __name__ == "__main__":
    del sys.argv[0]
    if Path(sys.argv[0]).name == "flwr":
        compat.set_local_superlink_timeout(120)  # Flower's 15 s are too few on a busy machine.
    subprocess.Popen.__init__ = _start_attached  # type: ignore[assignment,method-assign]
    runpy.run_path(sys.argv[0], run_name="__main__")
