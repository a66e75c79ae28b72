"""Child processes that cannot outlive this one, and what they are given: cores, variables and loopback ports."""

import math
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
_CGROUP = Path("/sys/fs/cgroup")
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


def is_listening(port: int | str) -> bool:
    """Whether a server takes connections on this loopback port."""
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, int(port))) == 0


def is_open(end: socket.socket) -> bool:
    """Whether the process at the socket's other end is still there, or has left something to read."""
    try:
        return bool(end.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
    except OSError as error:
        return isinstance(error, BlockingIOError)


def failure(what: str, log: Path) -> ReplayError:
    """An error that shows the end of a process's log, which is about to be deleted."""
    lines = re.sub(r"\x1b\[[0-9;]*m", "", log.read_text(errors="replace")).strip().splitlines()
    return ReplayError(f"{what} Its log ends:\n" + "\n".join(lines[-15:]) if lines else what)


def usable_cores() -> int:
    """The cores that this process may use, counting affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2, then v1.
        with suppress(OSError, ValueError):  # With no quota, v2 says "max" and v1 says -1.
            quota, period = (int(word) for name in files for word in (_CGROUP / name).read_text().split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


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
