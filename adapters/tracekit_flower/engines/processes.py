"""Child processes that cannot outlive this one."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tracekit.errors import ReplayError, TracekitError

ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS", "TF_NUM_INTRAOP_THREADS"),
    "1",
)
NO_CALLS_HOME = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
}
LOOPBACK = "127.0.0.1"
_LEADER = 'trap "" TERM HUP; read line; kill -s TERM 0; rm -rf -- "$@"; kill -s KILL 0'


def environment() -> dict[str, str]:
    """For our Python processes: they import what this one does, call nobody, and reach each other with no proxy."""
    direct = ",".join(filter(None, [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), LOOPBACK]))
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**os.environ, **NO_CALLS_HOME, "PYTHONPATH": path, "no_proxy": direct, "NO_PROXY": direct}


@contextmanager
def free_address() -> Iterator[str]:
    """A loopback address for a server that starts inside the block."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((LOOPBACK, 0))
        address = f"{LOOPBACK}:{holder.getsockname()[1]}"
        if sys.platform != "linux":  # Only Linux lets the server share the port with us, and so keeps others off it.
            holder.close()
        yield address


def failure(what: str, log: Path) -> ReplayError:
    """An error that shows the end of a process's log, which is about to be deleted."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", log.read_text(errors="replace")).strip().splitlines()
    return ReplayError(f"{what} Its log ends:\n" + "\n".join(lines[-15:]) if lines else what)


def usable_cores() -> int:
    """The cores that this process may use, counting affinity and a container's quota."""
    from loky import cpu_count

    return int(cpu_count())


class ProcessGroup:
    """Processes that end together, with all that they started: when the group is closed, or when this process dies.

    The group's leader is a shell that waits on a pipe from here and then kills the group. That works after SIGKILL,
    and on processes that are stuck in native code. The terminal's Ctrl-C does not reach the group, so only the caller
    reacts to it. If this process dies, the leader also deletes the `scratch` folders.
    """

    def __init__(self, *scratch: Path) -> None:
        if os.name != "posix":
            raise TracekitError("Running clients in other processes needs Linux or macOS. On Windows, use WSL.")
        self._leader = subprocess.Popen(
            ["/bin/sh", "-c", _LEADER, "tracekit-cleanup", *scratch],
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

    def close(self, patience: float = 0) -> None:
        """Kill the group, and give the members' own children up to `patience` seconds to vanish."""
        if self._leader.returncode is None:  # Until the leader is waited for, its id cannot be a stranger's.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.id, signal.SIGKILL)
        self.disown()
        for process in (self._leader, *self._members):
            process.wait()
        deadline = time.monotonic() + patience
        with suppress(ProcessLookupError, PermissionError):
            while time.monotonic() < deadline:
                os.killpg(self.id, 0)
                time.sleep(0.01)

    def disown(self) -> None:
        """Drop this process's end of the pipe. A forked copy does so, or the group would wait for it as well."""
        assert self._leader.stdin is not None
        self._leader.stdin.close()
