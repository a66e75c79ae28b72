"""How much memory there is, and how much of it one worker may keep."""

import os
import resource
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from tracekit_flower.engines.processes import usable_cores

PHYSICAL = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def peak_memory() -> int:
    """The most bytes that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def workers_share() -> float:
    """The bytes of data that one worker may keep. There is a worker a core, and together they get a third."""
    return _usable() / 3 / usable_cores()


@cache
def _usable() -> int:
    limits = [PHYSICAL]
    for file in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)
