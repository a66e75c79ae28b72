"""Making an app's own number of passes over its training loader come to the planned epochs, or steps."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, repeat
from typing import Any
from weakref import WeakSet

import torch
from torch.utils.data import DataLoader

from tracekit.patches import patched


class PassSteering:
    """Shares out one turn's batches evenly over the `passes` that the app makes. `len(loader)` is that of a pass.

    The batches are those of `epochs` real passes, each shuffled anew, or the first `steps` of any number of them.
    A pass without gradients is left alone. After the last pass it all starts again, as for a second model.
    """

    def __init__(self, passes: int, epochs: int, steps: int | None, is_training: Callable[[DataLoader], bool]) -> None:
        self._passes, self._epochs, self._steps, self._is_training = passes, epochs, steps, is_training
        self._iterate, self._measure = DataLoader.__iter__, DataLoader.__len__
        self._scored: WeakSet[DataLoader] = WeakSet()
        self._batches: Iterator[Any] = iter(())
        self._current = self._next = 0
        self.recounted: dict[int, int] = {}
        """The samples, or batches, in a real pass, by the number that the app would count in its last."""

    @contextmanager
    def active(self) -> Iterator[None]:
        self._iterate = DataLoader.__iter__
        with (
            patched(DataLoader, "__iter__", lambda loader: self._begin(loader)),
            patched(DataLoader, "__len__", lambda loader: self._length(loader)),
        ):
            yield

    def _length(self, loader: DataLoader) -> int:
        # Opacus takes its sampling rate from the length.
        by_opacus = sys._getframe(2).f_globals.get("__name__", "").startswith("opacus.")
        if by_opacus or loader in self._scored or not self._steers(loader):
            return self._measure(loader)
        return max(self._size(loader, self._current), 1)

    def _steers(self, loader: DataLoader) -> bool:
        return self._is_training(loader) and self._measure(loader) > 0

    def _total(self, loader: DataLoader) -> int:
        return self._epochs * self._measure(loader) if self._steps is None else self._steps

    def _size(self, loader: DataLoader, number: int) -> int:
        """The batches of one of the app's passes. The longer ones come first."""
        size, longer = divmod(self._total(loader), self._passes)
        return size + (number < longer)

    def _begin(self, loader: DataLoader) -> Any:
        if not (torch.is_grad_enabled() and self._steers(loader)):
            self._scored.add(loader)
            return self._iterate(loader)
        self._scored.discard(loader)
        self._recount(loader)
        if self._steps is None and not self._epochs % self._passes:
            return chain.from_iterable(map(self._iterate, repeat(loader, self._epochs // self._passes)))
        self._current = self._next
        if not self._current:
            self._batches = chain.from_iterable(map(self._iterate, repeat(loader)))
        return self._deliver(self._size(loader, self._current))

    def _deliver(self, size: int) -> Iterator[Any]:
        """A pass counts as made with its last batch. So a look at the first batch is none."""
        yield from islice(self._batches, max(size - 1, 0))
        self._next = (self._current + 1) % self._passes
        if size:
            yield next(self._batches)

    def _recount(self, loader: DataLoader) -> None:
        if loader.batch_size is None:
            return
        batch_size, batches = loader.batch_size, self._measure(loader)
        volume = min(len(loader.dataset), batches * batch_size)  # type: ignore[arg-type]

        def samples_in(count: int) -> int:
            return count // batches * volume + count % batches * batch_size

        total, last = self._total(loader), self._size(loader, self._passes - 1)
        self.recounted = {last: batches, samples_in(total) - samples_in(total - last): volume}
