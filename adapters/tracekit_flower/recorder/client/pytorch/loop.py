"""What the hooks saw in one call: passes over data, their batches and targets, and optimizer steps."""

import math
import sys
import weakref
from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracekit_flower.recorder.client import protections
from tracekit_flower.recorder.client.pytorch.batches import (
    BatchLayout,
    classes_in,
    columns_of,
    copy_of,
    one_hot_widths,
    parts_of,
    positions_of,
    size_of,
    sizes_beside_input,
    values_of,
)

Target = tuple[Any, int | None]
"""The class of each sample as a loss read it, and its width: the number of classes, if the loss shows it."""


@dataclass(frozen=True, eq=False)
class BatchSource:
    """Where an iterator's batches come from."""

    dataset: Any
    sampler: Any  # The batch sampler if `collated`.
    collated: bool
    stream: bool
    ordered: bool  # Whether the indices that were drawn tell which samples a batch holds.

    @property
    def batch_size(self) -> int | None:
        return getattr(self.sampler, "batch_size", sys.maxsize) if self.collated else None

    def samplers(self) -> list[Any]:
        """The batch sampler, and the samplers that it draws from."""
        found = [self.sampler]
        while len(found) < 8 and (inner := getattr(found[-1], "sampler", None)) is not None:
            found.append(inner)
        return found


@dataclass(slots=True)
class Batch:
    size: int | None
    positions: "array[int] | None"  # Which samples of the data set it holds.
    columns: dict[str, Any]
    targets: list[Target]  # Of the classification losses that came while it was its pass's newest.


@dataclass(eq=False, slots=True)
class Pass:
    """One iterator's way through its data, as far as the app took it."""

    source: BatchSource
    from_start: bool
    redundant: bool  # An earlier pass has trained on every sample, so this one's batches are only counted.
    batches: list[Batch] = field(default_factory=list)
    ended: bool = False

    # From the first batch:
    keys: tuple[str, ...] = ()
    layout: BatchLayout | None = None
    one_hot_widths: set[int] = field(default_factory=set)
    part_sizes: dict[str, int] = field(default_factory=dict)  # Only if there are several parts beside the input.
    first_tensors: dict[str, Any] = field(default_factory=dict)  # The columns themselves, until the losses have come.

    # From the losses:
    given_to_loss: dict[str, bool] = field(default_factory=dict)
    """Whether a loss got that very tensor. A column that would have had to be converted has no entry."""
    other_targets: set[str] = field(default_factory=set)
    """The parts that seem to be the targets of losses which are not followed batch by batch."""
    compared: dict[Any, list[Any]] = field(default_factory=dict)
    """What each place in an evaluation's code compared, piece by piece."""

    # From the optimizers:
    pending: int = 0  # Batches fetched with gradients on since the last step.
    trained_on: int = 0  # Batches up to the last step that followed one.
    accumulations: dict[int, int] = field(default_factory=lambda: defaultdict(int))  # Steps by batches pending.
    steps: int = 0  # Those at which its batch was the newest.
    optimizers: set["SeenOptimizer"] = field(default_factory=set)  # Those that took them.
    late_steps: int = 0  # Those of them that came after its end, with no new batch.

    def is_whole(self) -> bool:
        """Whether every batch was fetched. Lightning and others stop at the last, without asking for one more."""
        if not self.from_start:
            return False
        if self.ended:
            return True
        if self.source.stream:
            return size_in(self.batches) == length(self.source.dataset)
        # A step cap may end on fetching the last batch.
        left_over = self.pending == 1 and self.accumulations.keys() == {1}
        return len(self.batches) == length(self.source.sampler) and not left_over

    def used(self) -> list[Batch]:
        """The batches that the app used. A step cap usually fetches one more than it trains on."""
        return self.batches[: self.trained_on] if self.steps and not self.is_whole() else self.batches

    def covers_dataset(self) -> bool:
        """Whether it has trained on every sample of its data set."""
        if self.redundant or sum(self.accumulations.values()) < 2 or self.trained_on < len(self.batches):
            return False
        if any(batch.positions is None for batch in self.batches):
            return False
        distinct = np.count_nonzero(np.diff(np.sort(positions_in(self.batches)))) + 1
        return bool(distinct == length(self.source.dataset))

    def read(self, batch: Any, indices: Any) -> Batch:
        """What is kept of a batch."""
        positions = positions_of(indices)
        if positions and self.layout:
            columns = self.layout.columns(batch, len(positions))
            if columns is not None:
                return Batch(len(positions), positions, columns, [])
        parts = parts_of(batch)
        size = size_of(parts, self.source.batch_size) if positions is None else len(positions)
        columns = columns_of(parts, size) if size else {}
        if not self.keys:
            self.keys = tuple(parts)
            self.layout = BatchLayout.of(batch, columns) if size else None
            if size and columns:
                self.one_hot_widths = one_hot_widths(parts, size)
                self.part_sizes = sizes_beside_input(parts, size) if len(parts) > 2 else {}
                self.first_tensors = {key: parts[key] for key in columns if hasattr(parts[key], "data_ptr")}
        return Batch(size, positions, columns, [])

    def identify(self, target: Any) -> None:
        """Note which of the first batch's tensors is the target, and which could have been but is not."""
        for key, part in self.first_tensors.items():
            alike = (part.dtype, part.device, part.layout) == (target.dtype, target.device, target.layout)
            if alike and not self.given_to_loss.get(key):
                self.given_to_loss[key] = not part.is_sparse and part.data_ptr() == target.data_ptr()
        if len(self.batches) > 2:
            self.first_tensors.clear()


@dataclass(eq=False)
class SeenOptimizer:
    name: str
    learning_rate: float | None
    inherits: bool = False  # Whether its step overrides another, which it may call.
    steps: int = 0


class Loop:
    """Collects one call's events. It runs once a batch, so all judging is left for later."""

    def __init__(self, phase: str) -> None:
        self.phase = phase
        self.passes: list[Pass] = []
        self.open: dict[int, Pass] = {}  # By iterator.
        self.recent: dict[int, Pass] = {}  # Those that a loss may belong to, by data set.
        self.optimizers: dict[tuple[type | None, int], SeenOptimizer] = {}  # By class and first parameter.
        self.steps = 0
        self.protection: str | None = None
        self.broken = False

        # The hooks that look for targets are taken out while they have nothing to find.
        self.hooked = False
        self.loss_hooks = ExitStack()
        self.graph_hooks = ExitStack()
        self.graphs_left: float = 8  # To search for a hand-made loss.
        self.other_graphs_left: int | None = None  # To search for other targets, once a batch has room for them.
        self.token = object()  # Stands for this call on an iterator, which may outlive it.

        self._largest_batch = 0
        self._covered: dict[int, Batch] = {}  # For each data set whose samples are all known, a usual batch.
        self._pending: list[Pass] = []
        self._latest: Pass | None = None
        self._by_id: dict[int, tuple[weakref.ref[Any], SeenOptimizer]] = {}

    def on_start(self, iterator: int, source: BatchSource, from_start: bool) -> Pass:
        if not self.passes:
            self.protection = self.protection or protections.on_stack()
        self.protection = self.protection or protections.protection_of(type(source.sampler).__module__)
        if self.phase == "train" and self._latest is not None and self._latest.covers_dataset():
            usual = size_in(self._latest.batches) // len(self._latest.batches)
            self._covered[id(self._latest.source.dataset)] = Batch(usual, None, {}, [])
        self.open[iterator] = Pass(source, from_start, redundant=id(source.dataset) in self._covered)
        self.passes.append(self.open[iterator])
        return self.open[iterator]

    def on_end(self, iterator: int) -> None:
        if finished := self.open.pop(iterator, None):
            finished.ended = True

    def on_batch(self, current: Pass, batch: Any, indices: Any, gradients: bool) -> None:
        if not gradients and self.phase == "train":
            return
        if current.redundant:
            seen = self._covered[id(current.source.dataset)]
        else:
            seen = current.read(batch, indices)
            if seen.size and seen.size > self._largest_batch:
                self._largest_batch = seen.size
        if not current.batches:
            self._make_recent(current, seen)
        current.batches.append(seen)
        if gradients:
            if not current.pending:
                self._pending.append(current)
            current.pending += 1
            self._latest = current

    def _make_recent(self, current: Pass, first: Batch) -> None:
        dataset = id(current.source.dataset)
        for key, one in list(self.recent.items()):
            if one.ended or key == dataset:
                del self.recent[key]
                one.first_tensors.clear()  # A worker's tensor holds a file open.
        if first.columns:
            self.recent[dataset] = current
            if current.part_sizes and self.other_graphs_left is None:
                self.other_graphs_left = 3  # An adversary may have a backward pass of its own.

    def on_target(self, tensor: Any, width: int | None) -> bool:
        """Take in what a classification loss reads, and say whether it has one class a sample."""
        target = classes_in(tensor, width, most=2 * self._largest_batch)
        if target is None:
            return False
        for one in self.recent.values():
            one.batches[-1].targets.append(target)
            if one.first_tensors:
                one.identify(tensor)
        return True

    def on_other_target(self, tensor: Any, width: int | None) -> None:
        """Note which parts a loss may read, if it is not followed. A `width` of 0 says that it reads no classes."""
        classes = classes_in(tensor, width, most=self._largest_batch)
        for one in self.recent.values():
            if classes and any(values_of(read) == values_of(classes[0]) for read, _ in one.batches[-1].targets):
                continue
            for key, size in one.part_sizes.items():
                if classes is None or width == 0 or key not in one.batches[0].columns:
                    fits = size == tensor.numel()
                else:
                    fits = any(_agree(batch.columns.get(key, []), classes[0]) for batch in one.batches[-2:])
                if fits:
                    one.other_targets.add(key)

    def on_dense_target(self) -> None:
        """Note that a loss has a class for each token or pixel, so that any part but a column may be its target."""
        for one in self.recent.values():
            one.other_targets.update(key for key in one.keys if key not in one.batches[0].columns)

    def on_compared(self, place: Any, tensor: Any) -> None:
        """Take in one side of a comparison, if it has one value for each sample of a batch or of a whole pass."""
        if tensor.ndim == 2 and 0 in tensor.stride():  # Repeated for each of the top k predictions.
            tensor = tensor.select(tensor.stride().index(0), 0)
        size = tensor.numel()
        for one in self.recent.values():
            if size == max(tensor.shape, default=1) and size <= self._largest_batch * len(one.batches):
                one.compared.setdefault(place, []).append(copy_of(tensor))

    def on_step(self, optimizer: SeenOptimizer) -> None:
        optimizer.steps += 1
        self.steps += 1
        latest = self._latest
        if latest is not None:
            latest.steps += 1
            latest.optimizers.add(optimizer)
            if latest.ended and not self._pending:
                latest.late_steps += 1
        while self._pending:
            current = self._pending.pop()
            current.accumulations[current.pending] += 1
            current.pending = 0
            current.trained_on = len(current.batches)

    def on_skipped_step(self, optimizer: Any) -> None:
        """Count a step that a GradScaler left out, which has used up its batches like any other."""
        parameter = _first_parameter(optimizer)
        seen = next((seen for key, seen in self.optimizers.items() if key[1] == parameter), None)
        if seen is None:
            seen = self.optimizers[None, parameter] = SeenOptimizer(type(optimizer).__name__, _rate(optimizer))
        self.on_step(seen)

    def seen(self, optimizer: Any) -> SeenOptimizer:
        """The entry for one of the app's optimizers."""
        key = id(optimizer)
        known = self._by_id.get(key)
        if known is None or known[0]() is not optimizer:
            known = self._by_id[key] = weakref.ref(optimizer), self._enter(optimizer)
        return known[1]

    def _enter(self, optimizer: Any) -> SeenOptimizer:
        kind, parameter = type(optimizer), _first_parameter(optimizer)
        if (kind, parameter) not in self.optimizers:
            # Opacus steps the app's optimizer from its own.
            self.protection = self.protection or protections.on_stack()
            # Skipped steps may have come first, and through a wrapper of this optimizer.
            seen = self.optimizers.pop((None, parameter), None) or SeenOptimizer("", _rate(optimizer))
            seen.name = kind.__name__
            seen.inherits = sum("step" in vars(base) for base in kind.__mro__) > 2
            self.optimizers[kind, parameter] = seen
        return self.optimizers[kind, parameter]


@dataclass(frozen=True)
class Samples:
    """The samples behind some passes over one data set, each once however often it was drawn."""

    passes: list[Pass]
    columns: dict[str, list[Any]]
    volume: int | None
    volume_known: bool  # False when the volume is only how many were seen.


def length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def size_in(batches: Iterable[Batch]) -> int:
    return sum([batch.size or 0 for batch in batches])


def positions_in(batches: Iterable[Batch]) -> np.ndarray:
    return np.frombuffer(b"".join([batch.positions for batch in batches if batch.positions]), np.int64)


def _agree(column: Any, classes: Any) -> bool:
    """Whether a column of one batch is the classes, perhaps under other names."""
    values, read = values_of(column), values_of(classes)
    if len(values) != len(read):
        return False
    if values == read:
        return True
    names = list(map(str, values))
    return 1 < len(set(names)) == len(set(read)) == len(set(zip(names, read, strict=True))) < len(read)


def _rate(optimizer: Any) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if rate is not None and 0 <= float(rate) < math.inf else None


def _first_parameter(optimizer: Any) -> int:
    """The id by which an optimizer is known again, since some apps make a new one for each epoch."""
    return id(next(iter(optimizer.param_groups[0]["params"]), None))
