"""Which line of an app made a DataLoader. The same line makes the same kind of loader for every client."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

from torch.utils.data import DataLoader, SequentialSampler

from tracekit_torch.steering.marks import Site


class Origin(NamedTuple):
    """A loader as the app made it."""

    site: Site | None
    dataset: Any
    sampler: Any
    batch_size: int | None
    shuffled: bool


class Loaders:
    """The live DataLoaders of the code in `folder`. Apps keep them between messages, so this outlives one."""

    def __init__(self, folder: Path) -> None:
        self._prefix = f"{folder}{os.sep}"
        self.origins: WeakKeyDictionary[DataLoader, Origin] = WeakKeyDictionary()

    @contextmanager
    def watched(
        self,
        made: Callable[[DataLoader], object] = lambda loader: None,
        started: Callable[[DataLoader], object] = lambda loader: None,
    ) -> Iterator[None]:
        """Call `made` with each new loader, and `started` before each pass over one."""
        initialize, iterate = DataLoader.__init__, DataLoader.__iter__

        def noted_initialize(loader: DataLoader, *args: Any, **kwargs: Any) -> None:
            initialize(loader, *args, **kwargs)
            self._note(loader)
            made(loader)

        def noted_iterate(loader: DataLoader) -> Any:
            if loader not in self.origins:  # A copy, or one read from a file.
                self._note(loader, known=False)
            started(loader)
            return iterate(loader)

        noted_initialize.__wrapped__ = initialize  # type: ignore[attr-defined]  # Lightning reads the signature.
        with patch.multiple(DataLoader, __init__=noted_initialize, __iter__=noted_iterate):
            yield

    def _note(self, loader: DataLoader, known: bool = True) -> None:
        own_batches = loader.batch_size is None and loader.batch_sampler is not None
        shuffled = own_batches or not (
            isinstance(loader.sampler, SequentialSampler | list | range)
            or getattr(loader.sampler, "shuffle", 1) is False
        )
        site = self._caller() if known else None
        self.origins[loader] = Origin(site, loader.dataset, loader.sampler, loader.batch_size, shuffled)

    def _caller(self) -> Site | None:
        frame: FrameType | None = sys._getframe()
        while frame and not frame.f_code.co_filename.startswith(self._prefix):
            frame = frame.f_back
        if frame is None:
            return None
        return Site(frame.f_code.co_filename.removeprefix(self._prefix), frame.f_code.co_qualname, frame.f_lasti)
