"""How to know a DataLoader again in another process. Reading these does not import torch."""

from typing import NamedTuple


class Site(NamedTuple):
    """The place in an app's code that made a loader. It makes the same kind of loader for every client."""

    file: str
    function: str
    instruction: int


class RunningLoops(NamedTuple):
    """The app's loops that are running when a pass over a loader begins."""

    counts: tuple[int, ...] = ()
    """How often they go round, for those that go over a `range` of variables."""
    may_stop: bool = False
    """Whether one has a `break` or a `return`."""


class Mark(NamedTuple):
    """What a loader is known by: its site, whether it shuffles, and the size of its data set."""

    site: Site | None
    shuffled: bool
    size: int
    loops: RunningLoops = RunningLoops()
    """Those around its first training pass, which is no part of how it is known."""
