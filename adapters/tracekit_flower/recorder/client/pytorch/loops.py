"""What happened in one call: passes over data, and optimizer steps."""

import sys
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracekit_flower.recorder.client import protections
from tracekit_flower.recorder.client.pytorch.batches import (
    Layout,
    columns_of,
    copy_of,
    one_hot_widths,
    parts_of,
    positions_of,
    size_of,
    sizes_beside_input,
    values_of,
)
from tracekit_flower.recorder.client.pytorch.losses import classes_in

Target = tuple[Any, int | None]
"""The class of each sample as a loss read it, and the number of classes if the loss shows it."""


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
    targets: list[Target]
    """Those of the classification losses that came while it was its pass's newest."""


def size_in(batches: Iterable[Batch]) -> int:
    return sum([batch.size or 0 for batch in batches])


def positions_in(batches: Iterable[Batch]) -> np.ndarray:
    return np.frombuffer(b"".join([batch.positions for batch in batches if batch.positions]), np.int64)


@dataclass(eq=False, slots=True)
class Pass:
    """One iterator's way through its data, as far as the app took it."""

    source: Source
    from_start: bool
    redundant: bool
    """An earlier pass has trained on every sample, so this one's batches are only counted."""
    batches: list[Batch] = field(default_factory=list)
    keys: tuple[str, ...] = ()
    """The names of its batches' parts."""
    layout: Layout | None = None
    one_hot_widths: set[int] = field(default_factory=set)
    first_tensors: dict[str, Any] = field(default_factory=dict)
    """The first batch's columns themselves, until its losses have come."""
    handed: dict[str, bool] = field(default_factory=dict)
    """Whether a loss was given that very tensor. It is not known for one that would have had to be converted."""
    sizes: dict[str, int] = field(default_factory=dict)
    """The number of values in each part of the first batch beside the input, if there are several such parts."""
    rivals: set[str] = field(default_factory=set)
    """The parts that seem to be the targets of losses which are not followed batch by batch."""
    compared: dict[Any, list[Any]] = field(default_factory=dict)
    """What each place in an evaluation's code compared, piece by piece."""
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
    inherits: bool = False
    """Whether its step overrides another, which it may call."""
    steps: int = 0


class Loop:
    """Collects one call's events. It runs once a batch, so all judging is left for later."""

    def __init__(self, phase: str, label_key: Callable[[], str | None], untaught: bool) -> None:
        self.phase = phase
        self.label_key = label_key
        self.untaught = untaught
        """Whether this is an evaluation by a client that has not trained."""
        self.passes: list[Pass] = []
        self.open: dict[int, Pass] = {}
        self.steppers: dict[tuple[type | None, int], Stepper] = {}
        self.loss: dict[str, Any] | None = {"column": None} if phase == "train" else None
        """What training's losses showed about the labels, to be kept for evaluation. `infer` fills it in."""
        self.loss_hooks, self.graph_hooks, self.hooked = ExitStack(), ExitStack(), False
        """The hooks that look for targets. They are taken out while they have nothing to find."""
        self.listening: dict[int, Pass] = {}
        """The passes that a loss may belong to, by data set."""
        self.graphs_left: float = 8
        """How many more graphs to search for a hand-made loss."""
        self.rival_graphs_left: int | None = None
        """How many more to search for the targets of other losses, once a batch has room for them."""
        self.steps = 0
        self.protection: str | None = None
        self.largest_batch = 0
        self.broken = False
        self.token = object()
        """Stands for this call on an iterator, which may outlive it."""
        self._covered: dict[int, Batch] = {}
        """For each data set whose samples are all known, a batch of the usual size."""
        self._waiting: list[Pass] = []
        self._latest: Pass | None = None
        self._known: dict[int, tuple[weakref.ref[Any], Stepper]] = {}

    def on_start(self, iterator: int, source: Source, from_start: bool) -> Pass:
        if not self.passes:
            self.protection = self.protection or protections.on_stack()
        self.protection = self.protection or protections.protection_of(type(source.sampler).__module__)
        if self.phase == "train" and self._latest is not None and _covers_its_dataset(self._latest):
            usual = size_in(self._latest.batches) // len(self._latest.batches)
            self._covered[id(self._latest.source.dataset)] = Batch(usual, None, {}, [])
        self.open[iterator] = Pass(source, from_start, id(source.dataset) in self._covered)
        self.passes.append(self.open[iterator])
        return self.open[iterator]

    def on_batch(self, current: Pass, batch: Any, indices: Any, gradients: bool) -> None:
        if not gradients and self.phase == "train":
            return
        if current.redundant:
            seen = self._covered[id(current.source.dataset)]
        else:
            seen = _read(current, batch, indices)
            if seen.size and seen.size > self.largest_batch:
                self.largest_batch = seen.size
        if not current.batches:
            self._listen_to(current, seen)
        current.batches.append(seen)
        if gradients:
            if not current.waiting:
                self._waiting.append(current)
            current.waiting += 1
            self._latest = current

    def _listen_to(self, current: Pass, first: Batch) -> None:
        dataset = id(current.source.dataset)
        for key, one in list(self.listening.items()):
            if one.ended or key == dataset:
                del self.listening[key]
                one.first_tensors.clear()  # A worker's tensor holds a file open.
        if first.columns:
            self.listening[dataset] = current
            if current.sizes and self.rival_graphs_left is None:
                self.rival_graphs_left = 3  # An adversary may have a backward pass of its own.

    def on_target(self, tensor: Any, width: int | None) -> bool:
        """Take in what a classification loss reads, and say whether it has one class a sample."""
        target = classes_in(tensor, width, most=2 * self.largest_batch)
        if target is None:
            return False
        for one in self.listening.values():
            one.batches[-1].targets.append(target)
            if one.first_tensors:
                _trace(one, tensor)
        return True

    def on_other_target(self, tensor: Any, width: int | None) -> None:
        """Note which parts a loss may read, if it is not followed. A `width` of 0 says that it reads no classes."""
        classes = classes_in(tensor, width, most=self.largest_batch)
        for one in self.listening.values():
            if classes and any(values_of(read) == values_of(classes[0]) for read, _ in one.batches[-1].targets):
                continue
            for key, size in one.sizes.items():
                if classes is None or width == 0 or key not in one.batches[0].columns:
                    fits = size == tensor.numel()
                else:
                    fits = any(_agree(batch.columns.get(key, []), classes[0]) for batch in one.batches[-2:])
                if fits:
                    one.rivals.add(key)

    def on_dense_target(self) -> None:
        """A loss has a class for each token or pixel, and so the task is not to classify samples."""
        for one in self.listening.values():
            one.rivals.update(key for key in one.keys if key not in one.batches[0].columns)

    def on_compared(self, place: Any, tensor: Any) -> None:
        """Take in one side of a comparison, if it has one value for each sample of a batch or of a whole pass."""
        if tensor.ndim == 2 and 0 in tensor.stride():  # Repeated for each of the top k predictions.
            tensor = tensor.select(tensor.stride().index(0), 0)
        size = tensor.numel()
        for one in self.listening.values():
            if size == max(tensor.shape, default=1) and size <= self.largest_batch * len(one.batches):
                one.compared.setdefault(place, []).append(copy_of(tensor))

    def on_end(self, iterator: int) -> None:
        if (finished := self.open.pop(iterator, None)) is not None:
            finished.ended = True

    def stepper_of(self, optimizer: Any) -> Stepper:
        known = self._known.get(key := id(optimizer))
        if known is None or known[0]() is not optimizer:
            known = self._known[key] = weakref.ref(optimizer), self._find_stepper(optimizer)
        return known[1]

    def _find_stepper(self, optimizer: Any) -> Stepper:
        if (key := _identity(optimizer)) not in self.steppers:
            # Opacus steps the app's optimizer from its own.
            self.protection = self.protection or protections.on_stack()
            # Skipped steps may have come first, and through a wrapper of this optimizer.
            stepper = self.steppers.pop((None, key[1]), None) or Stepper("", _learning_rate(optimizer))
            stepper.name = type(optimizer).__name__
            stepper.inherits = sum("step" in vars(kind) for kind in type(optimizer).__mro__) > 2
            self.steppers[key] = stepper
        return self.steppers[key]

    def on_skipped_step(self, optimizer: Any) -> None:
        """A step that a GradScaler left out has used up its batches like any other."""
        _, parameter = _identity(optimizer)
        stepper = next((stepper for key, stepper in self.steppers.items() if key[1] == parameter), None)
        if stepper is None:
            stepper = self.steppers[None, parameter] = Stepper(type(optimizer).__name__, _learning_rate(optimizer))
        self.on_step(stepper)

    def on_step(self, stepper: Stepper) -> None:
        stepper.steps += 1
        self.steps += 1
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
        return Batch(len(positions), positions, columns, [])
    parts = parts_of(batch)
    size = size_of(parts, current.source.batch_size) if positions is None else len(positions)
    columns = columns_of(parts, size) if size else {}
    if not current.keys:
        current.keys, current.layout = tuple(parts), Layout.of(batch, columns) if size else None
        if size and columns:
            current.one_hot_widths = one_hot_widths(parts, size)
            current.sizes = sizes_beside_input(parts, size) if len(parts) > 2 else {}
            current.first_tensors = {key: parts[key] for key in columns if hasattr(parts[key], "data_ptr")}
    return Batch(size, positions, columns, [])


def _agree(column: Any, classes: Any) -> bool:
    """Whether a column of one batch is the classes, perhaps under other names."""
    values, read = list(map(str, values_of(column))), values_of(classes)
    if len(values) != len(read):
        return False
    if values_of(column) == read:
        return True
    return 1 < len(set(values)) == len(set(read)) == len(set(zip(values, read, strict=True))) < len(read)


def _trace(one: Pass, target: Any) -> None:
    """Note which of the first batch's tensors is the target, and which could have been but is not."""
    for key, part in one.first_tensors.items():
        if (part.dtype, part.device, part.layout) == (target.dtype, target.device, target.layout):
            one.handed[key] = one.handed.get(key) or (not part.is_sparse and part.data_ptr() == target.data_ptr())
    if len(one.batches) > 2:
        one.first_tensors.clear()


def _learning_rate(optimizer: Any) -> float | None:
    rate = optimizer.param_groups[0].get("lr")
    return float(rate) if rate is not None and 0 <= float(rate) < float("inf") else None


def _covers_its_dataset(one: Pass) -> bool:
    if one.redundant or sum(one.fed.values()) < 2 or one.trained_on < len(one.batches):
        return False
    if any(batch.positions is None for batch in one.batches):
        return False
    return bool(np.count_nonzero(np.diff(np.sort(positions_in(one.batches)))) + 1 == length(one.source.dataset))


def _identity(optimizer: Any) -> tuple[type, int]:
    """By its first parameter, since some apps make a new optimizer for each epoch."""
    return type(optimizer), id(next(iter(optimizer.param_groups[0]["params"]), None))
