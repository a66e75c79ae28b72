"""How to know a DataLoader again in another process. Reading these does not import torch."""

from typing import NamedTuple


class Site(NamedTuple):
    """The place in an app's code that made a loader."""

    file: str
    function: str
    instruction: int


class Mark(NamedTuple):
    site: Site | None
    shuffled: bool
    size: int
