"""`flwr run` as a child that is followed to its end, and leaves nothing running."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from tracekit_flower import compat
from tracekit_flower.engines.launcher import flower_command, flower_environment
from tracekit_flower.engines.processes import ProcessGroup, free_address, is_listening
from tracekit_flower.recorder.status import MARK, Status

_GRACE_SECONDS = 5.0


@dataclass
class Followed:
    """What the run's output told."""

    run_id: str | None = None
    own_superlink: bool = False
    status: Status | None = None
    interrupted: bool = False

    @property
    def outlives_us(self) -> bool:
        """Whether the run is on a SuperLink that was there before."""
        return self.run_id is not None and not self.own_superlink


def flwr_run(app: Path, arguments: Sequence[str], scratch: Path) -> Followed:
    """Run `flwr run app arguments` in this working directory, with its output on standard error."""
    environment = flower_environment(os.environ)
    followed = Followed()
    ports = []
    with ExitStack() as stack:
        # A local SuperLink that is up holds the user's simulation settings, so it is used as `flwr run` would.
        # One that we start gets ports of its own, so that no other command comes to depend on it.
        usual_port = compat.local_superlink_port()
        if not (usual_port and is_listening(usual_port)):
            ports = [stack.enter_context(free_address()).split(":")[1] for _ in compat.PORT_VARIABLES]
            environment.update(zip(compat.PORT_VARIABLES, ports, strict=True))
        group = ProcessGroup(scratch)
        stack.callback(group.close, patience=2)
        command = flower_command("flwr", "run", str(app), "--stream", *arguments)
        process = group.start(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        reader = threading.Thread(target=_follow, args=(process.stdout, followed), daemon=True)
        reader.start()
        try:
            process.wait()
        except KeyboardInterrupt:
            followed.interrupted = True
        followed.own_superlink = any(map(is_listening, ports))
        with suppress(KeyboardInterrupt, ProcessLookupError):
            os.killpg(group.id, signal.SIGTERM)
            deadline = time.monotonic() + _GRACE_SECONDS
            while (reader.is_alive() or any(map(is_listening, ports))) and time.monotonic() < deadline:
                time.sleep(0.05)
    return followed


def _follow(lines: Iterable[bytes], followed: Followed) -> None:
    for line in (raw.decode(errors="replace") for raw in lines):
        if line.startswith(MARK):
            followed.status = Status.parse(line.removeprefix(MARK)) or followed.status
            continue
        if followed.run_id is None and (started := re.search(r"(?:started run |logstream for run_id `)(\d+)", line)):
            followed.run_id = started[1]
        with suppress(OSError, ValueError):  # With nobody reading, the child would block on a full pipe.
            print(line, end="", file=sys.stderr, flush=True)
