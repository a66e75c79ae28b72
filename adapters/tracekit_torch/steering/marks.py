"""How to know a DataLoader again in another process. Reading these does not import torch."""

from typing import NamedTuple


class Site(NamedTuple):
    """The place in an app's code that made a loader. It makes the same kind of loader for every client."""

    file: str
    function: str
    instruction: int


class Mark(NamedTuple):
    """What a loader is known by: its site, whether it shuffles, and the size of its data set."""

    site: Site | None
    shuffled: bool
    size: int
