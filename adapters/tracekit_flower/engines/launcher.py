"""Run as `python launcher.py PROGRAM ARGUMENTS`: one of Flower's programs, with what it starts kept in its group.

`flwr run` starts a local SuperLink that detaches, outlives the command, and keeps its first working directory.
"""

import runpy
import shutil
import subprocess
import sys
from typing import Any

from flwr.cli import constant

_start: Any = subprocess.Popen.__init__


def _start_attached(process: Any, args: Any, *rest: Any, start_new_session: bool = False, **options: Any) -> None:
    if isinstance(args, list) and args[:1] == ["flower-superlink"]:
        if "--database" in args:  # On a shared one, two SuperLinks would take each other's runs.
            position = args.index("--database")
            args = args[:position] + args[position + 2 :]
        args = [sys.executable, "-P", __file__, *args]
    _start(process, args, *rest, **options)


if __name__ == "__main__":
    sys.argv = sys.argv[1:]
    if sys.argv[0] == "flwr":
        vars(constant)["LOCAL_SUPERLINK_STARTUP_TIMEOUT"] = 120.0  # Flower's 15 s are too few on a busy machine.
    subprocess.Popen.__init__ = _start_attached  # type: ignore[assignment,method-assign]
    runpy.run_path(shutil.which(sys.argv[0]) or sys.argv[0], run_name="__main__")
