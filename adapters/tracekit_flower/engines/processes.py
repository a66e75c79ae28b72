"""Child processes that cannot outlive this one."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from signal import SIGTERM
from typing import Any

from tracekit.errors import TracekitError

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
    "1",
)


def usable_cores() -> int:
    """The cores that this process may use, counting affinity and a container's quota."""
    from loky import cpu_count

    return int(cpu_count())


def python_path() -> str:
    """A PYTHONPATH under which another process imports what this one does."""
    return os.pathsep.join(map(os.path.abspath, sys.path))


class ProcessGroup:
    """Processes that end together, with all that they started: when the group is closed, or when this process dies.

    The group's leader is a shell that waits on a pipe from here and then kills the group. That works after SIGKILL,
    and on processes that are stuck in native code. The terminal's Ctrl-C does not reach the group, so only the caller
    reacts to it.
    """

    def __init__(self) -> None:
        if os.name != "posix":
            raise TracekitError("Running clients in other processes needs Linux or macOS. On Windows, use WSL.")
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", "trap '' TERM HUP; read line; kill -s KILL 0"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._members: list[subprocess.Popen[bytes]] = []
        self.id = self._leader.pid

    def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, process_group=self.id, **options)
        self._members.append(process)
        return process

    def terminate(self) -> None:
        """Ask the members to stop."""
        with suppress(ProcessLookupError):
            os.killpg(self.id, SIGTERM)

    def close(self) -> None:
        if self._leader.returncode is None:  # Until the leader is waited for, its id cannot be a stranger's.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, 9)
        self.disown()
        for process in (self._leader, *self._members):
            process.wait()

    def disown(self) -> None:
        """Drop this process's end of the pipe. A forked copy does so, or the group would wait for it as well."""
        assert self._leader.stdin is not None
        self._leader.stdin.close()
