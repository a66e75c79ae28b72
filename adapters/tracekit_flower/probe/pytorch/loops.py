"""What happened in one call: passes over data, and optimizer steps."""

import sys
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from .. import protections
from .batches import Layout, columns_of, parts_of, positions_of, size_of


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
    ordered: bool
    """Whether the indices that were drawn tell which samples a batch holds."""

    @property
    def batch_size(self) -> int | None:
        return getattr(self.sampler, "batch_size", sys.maxsize) if self.collated else None

    @property
    def drops_last(self) -> bool:
        return bool(getattr(self.sampler, "drop_last", False))


@dataclass(slots=True)
class Batch:
    size: int | None
    positions: "array[int] | None"
    """Which samples of the data set it holds."""
    columns: dict[str, Any]


@lru_cache(maxsize=256)
def _sized(size: int) -> Batch:
    return Batch(size, None, {})


def positions_in(batches: Iterable[Batch]) -> np.ndarray:
    return np.frombuffer(b"".join([batch.positions for batch in batches if batch.positions]), np.int64)


@dataclass(eq=False, slots=True)
class Pass:
    """One iterator's way through its data, as far as the app took it."""

    source: Source
    from_start: bool
    redundant: bool
    """An earlier pass has trained on every sample, so only the sizes of this one's batches are kept."""
    batches: list[Batch] = field(default_factory=list)
    keys: tuple[str, ...] = ()
    """The names of its batches' parts."""
    layout: Layout | None = None
    ended: bool = False
    waiting: int = 0
    """Batches since the last optimizer step that were fetched with gradients on."""
    fed: dict[int, int] = field(default_factory=lambda: defaultdict(int))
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


class Loop:
    """Collects one call's events. It runs once a batch, so all judging is left for later."""

    def __init__(self, phase: str, label_key: Callable[[], str | None], wants_scores: bool) -> None:
        self.phase = phase
        self.label_key = label_key
        self.wants_scores = wants_scores
        """Whether this is an evaluation with no training to tell classes from other targets."""
        self.passes: list[Pass] = []
        self.open: dict[int, Pass] = {}
        self.steppers: dict[tuple[type, int], Stepper] = {}
        self.loss: dict[str, Any] | None = None
        self.until_loss = ExitStack()
        """The hooks that are of no more use once the loss is known."""
        self.protection: str | None = None
        self.largest_batch = 0
        self.broken = False
        self._covered: set[int] = set()
        self._waiting: list[Pass] = []
        self._latest: Pass | None = None
        self._known: dict[int, tuple[weakref.ref[Any], Stepper]] = {}
        self._stepping: dict[int, Stepper] = {}

    def on_start(self, iterator: int, source: Source, from_start: bool) -> Pass:
        if not self.passes:
            self.protection = self.protection or protections.on_stack()
        self.protection = self.protection or protections.protection_of(type(source.sampler).__module__)
        if self.phase == "train" and self._latest is not None and _covers_its_dataset(self._latest):
            self._covered.add(id(self._latest.source.dataset))
        self.open[iterator] = Pass(source, from_start, id(source.dataset) in self._covered)
        self.passes.append(self.open[iterator])
        return self.open[iterator]

    def on_batch(self, current: Pass, batch: Any, indices: Any, gradients: bool) -> None:
        if not gradients and self.phase == "train":
            return
        seen = _sized(len(indices)) if current.redundant and indices is not None else _read(current, batch, indices)
        current.batches.append(seen)
        if gradients:
            if not current.waiting:
                self._waiting.append(current)
            current.waiting += 1
            self._latest = current
        if seen.size and seen.size > self.largest_batch:
            self.largest_batch = seen.size

    def on_end(self, iterator: int) -> None:
        if (finished := self.open.pop(iterator, None)) is not None:
            finished.ended = True

    def before_step(self, optimizer: Any) -> None:
        known = self._known.get(key := id(optimizer))
        if known is None or known[0]() is not optimizer:
            known = self._known[key] = weakref.ref(optimizer), self._stepper_of(optimizer)
        self._stepping[key] = known[1]

    def _stepper_of(self, optimizer: Any) -> Stepper:
        if (key := _identity(optimizer)) not in self.steppers:
            # Opacus steps the app's optimizer from its own.
            self.protection = self.protection or protections.on_stack()
            rate = optimizer.param_groups[0].get("lr")
            rate = float(rate) if rate is not None and 0 <= float(rate) < float("inf") else None
            self.steppers[key] = Stepper(type(optimizer).__name__, rate)
        return self.steppers[key]

    def after_step(self, optimizer: int) -> None:
        # A subclass that calls `super().step()` fires the hooks twice.
        if (stepper := self._stepping.pop(optimizer, None)) is None:
            return
        stepper.steps += 1
        if (latest := self._latest) is not None:
            latest.led += 1
            latest.late += latest.ended and not self._waiting
        while self._waiting:
            current = self._waiting.pop()
            current.fed[current.waiting] += 1
            current.waiting, current.trained_on = 0, len(current.batches)


def _read(current: Pass, batch: Any, indices: Any) -> Batch:
    positions = positions_of(indices)
    if positions and current.layout and (columns := current.layout.columns(batch, len(positions))) is not None:
        return Batch(len(positions), positions, columns)
    parts = parts_of(batch)
    size = size_of(parts, current.source.batch_size) if positions is None else len(positions)
    columns = columns_of(parts, size) if size else {}
    if not current.keys:
        current.keys, current.layout = tuple(parts), Layout.of(batch, columns) if size else None
    return Batch(size, positions, columns)


def _covers_its_dataset(one: Pass) -> bool:
    if one.redundant or sum(one.fed.values()) < 2 or one.trained_on < len(one.batches):
        return False
    if any(batch.positions is None for batch in one.batches):
        return False
    return bool(np.count_nonzero(np.diff(np.sort(positions_in(one.batches)))) + 1 == length(one.source.dataset))


def _identity(optimizer: Any) -> tuple[type, int]:
    """By its first parameter, since some apps make a new optimizer for each epoch."""
    return type(optimizer), id(next(iter(optimizer.param_groups[0]["params"]), None))
