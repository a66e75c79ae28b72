"""What happened in one call: passes over data, and optimizer steps."""

import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .. import protections
from .batches import columns_of, parts_of, size_of


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


@dataclass(frozen=True, eq=False)
class Source:
    """Where an iterator's batches come from."""

    dataset: Any
    sampler: Any
    """The batch sampler if `collated`, else the sampler."""
    collated: bool
    stream: bool

    @property
    def batch_size(self) -> int | None:
        return getattr(self.sampler, "batch_size", sys.maxsize) if self.collated else None

    @property
    def drops_last(self) -> bool:
        return bool(getattr(self.sampler, "drop_last", False))


@dataclass(slots=True)
class Batch:
    size: int | None
    positions: np.ndarray | None
    """Which samples of the data set it holds."""
    columns: dict[str, Any]


@dataclass(eq=False)
class Pass:
    """One iterator's way through its data, as far as the app took it."""

    source: Source
    from_start: bool
    redundant: bool
    """An earlier pass has trained on every sample, so only the sizes of this one's batches are kept."""
    batches: list[Batch] = field(default_factory=list)
    keys: tuple[str, ...] = ()
    """The names of its batches' parts."""
    ended: bool = False
    waiting: int = 0
    """Batches since the last optimizer step that were fetched with gradients on."""
    fed: Counter[int] = field(default_factory=Counter)
    """How often a step followed how many batches."""
    led: int = 0
    """Steps at which its batch was the newest."""
    late: int = 0
    """Those of them that came after its end, with no new batch."""
    trained_on: int = 0
    """Batches up to the last step that it fed."""


@dataclass
class Stepper:
    """An optimizer."""

    name: str
    learning_rate: float | None
    steps: int = 0
    stepping: bool = False


class Loop:
    """Collects one call's events. It runs once a batch, so all judging is left for later."""

    def __init__(self, phase: str, label_key: Callable[[], str | None]) -> None:
        self.phase = phase
        self.label_key = label_key
        self.passes: list[Pass] = []
        self.steppers: dict[tuple[type, int], Stepper] = {}
        self.loss: dict[str, Any] | None = None
        self.protection: str | None = None
        self.largest_batch = 0
        self.broken = False
        self._open: dict[int, Pass] = {}
        self._covered: set[int] = set()
        self._waiting: list[Pass] = []
        self._latest: Pass | None = None

    def knows(self, iterator: int) -> bool:
        return iterator in self._open

    def on_start(self, iterator: int, source: Source, from_start: bool) -> None:
        if not self.passes:
            self.protection = self.protection or protections.on_stack()
        self.protection = self.protection or protections.protection_of(type(source.sampler).__module__)
        if self.phase == "train" and self._latest is not None and _covers_its_dataset(self._latest):
            self._covered.add(id(self._latest.source.dataset))
        self._open[iterator] = Pass(source, from_start, id(source.dataset) in self._covered)
        self.passes.append(self._open[iterator])

    def on_batch(self, iterator: int, batch: Any, indices: Any, gradients: bool) -> None:
        current = self._open[iterator]
        if self.phase == "train" and not gradients:
            return
        size: int | None
        if current.redundant and isinstance(indices, list):
            size = len(indices)
            current.batches.append(Batch(size, None, {}))
        else:
            parts = parts_of(batch)
            positions = None if current.source.stream else _positions(indices)
            size = size_of(parts, current.source.batch_size) if positions is None else len(positions)
            current.keys = current.keys or tuple(parts)
            current.batches.append(Batch(size, positions, columns_of(parts, size) if size else {}))
        if gradients:
            if not current.waiting:
                self._waiting.append(current)
            current.waiting += 1
            self._latest, self.largest_batch = current, max(self.largest_batch, size or 0)

    def on_end(self, iterator: int) -> None:
        if (finished := self._open.pop(iterator, None)) is not None:
            finished.ended = True

    def before_step(self, optimizer: Any) -> None:
        if (key := _identity(optimizer)) not in self.steppers:
            # Opacus steps the app's optimizer from its own.
            self.protection = self.protection or protections.on_stack()
            rate = optimizer.param_groups[0].get("lr")
            rate = float(rate) if rate is not None and 0 <= float(rate) < float("inf") else None
            self.steppers[key] = Stepper(type(optimizer).__name__, rate)
        self.steppers[key].stepping = True

    def after_step(self, optimizer: Any) -> None:
        stepper = self.steppers.get(_identity(optimizer))
        if stepper is None or not stepper.stepping:  # A subclass that calls `super().step()` fires the hooks twice.
            return
        stepper.stepping = False
        stepper.steps += 1
        if self._latest is not None:
            self._latest.led += 1
            self._latest.late += self._latest.ended and not self._waiting
        for current in self._waiting:
            current.fed[current.waiting] += 1
            current.waiting, current.trained_on = 0, len(current.batches)
        self._waiting.clear()


def _covers_its_dataset(one: Pass) -> bool:
    if one.redundant or one.fed.total() < 2 or one.trained_on < len(one.batches):
        return False
    drawn = [batch.positions for batch in one.batches if batch.positions is not None]
    return len(drawn) == len(one.batches) and len(np.unique(np.concatenate(drawn))) == length(one.source.dataset)


def _identity(optimizer: Any) -> tuple[type, int]:
    """By its first parameter, since some apps make a new optimizer for each epoch."""
    return type(optimizer), id(next(iter(optimizer.param_groups[0]["params"]), None))


def _positions(indices: Any) -> np.ndarray | None:
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    if not isinstance(indices, list | range):
        return None
    if len(indices) and not hasattr(indices[0], "__index__"):
        return None
    return np.array(indices, dtype=np.int64)
