"""Steering an app without a DataLoader: where it holds its samples, which of them are labels, and whose they are."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flwr.app import Message

from tracekit.errors import ReplayError
from tracekit.planning.factors import BATCH_SIZE, EPOCHS
from tracekit.schema import Phase
from tracekit.wording import counted
from tracekit_flower import compat
from tracekit_flower.recorder.client.frameworks import uses
from tracekit_flower.recorder.client.frameworks.hooks import listening
from tracekit_flower.recorder.client.frameworks.inference import main_use
from tracekit_flower.recorder.client.frameworks.uses import Use
from tracekit_flower.replays.app import tables
from tracekit_flower.replays.app.assignment import Indices
from tracekit_flower.replays.app.samples import SampleSet, make_sample_set
from tracekit_flower.replays.app.variables import Cut, Narrowing, Sighting, Spot, Survey

_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}


class LabelSource(NamedTuple):
    """Where the labels are: in a column of the table at `spot`, and at the positions that `positions` has, if any."""

    spot: Spot
    column: Any = None
    positions: Spot | None = None

    def read(self, sightings: Sequence[Sighting], size: int) -> SampleSet | None:
        """The labels, or None if these sightings do not have `size` of them."""
        sized = {one.spot: one.table for one in reversed(sightings) if one.size == size}
        with suppress(LookupError):
            table = {one.spot: one.table for one in sightings}[self.spot] if self.positions else sized[self.spot]
            values = next(values for name, values in tables.columns(table) if name == self.column)
            if self.positions:
                values = values[sized[self.positions]]
            return make_sample_set(size, values, tables.class_names_of(table, self.column))
        return None


@dataclass(frozen=True)
class PhaseArrays:
    """How the app holds the samples of one phase, in its call for that phase."""

    cuts: Sequence[Cut]
    """What to narrow. The other phase's samples are among them, since the app may scale or validate by those."""
    labels: LabelSource | None
    labels_in_call: bool = False
    """Whether the labels are in no variable, and are those that the framework is given."""
    held_out: float = 0.0
    """The share at the end of the samples that the framework does not train on."""
    recounts: bool = False
    """Whether the app has counted the samples before the cuts, as when it caches both."""
    sized_by: Spot | None = None
    """The data set that tells how many samples there are, if the reply goes by batches."""
    full_batch: int = 0
    """The app's own batch size, if its reply shows that it drops an incomplete batch."""


@dataclass(frozen=True)
class Arrays:
    """Where an app holds its samples. It is the same for all of its clients."""

    phases: Mapping[Phase, PhaseArrays] = field(default_factory=dict)
    sets_epochs: bool = False
    """Whether the epochs go into the one training call, as the app has no key for them."""
    adds_epochs: bool = False
    """Whether it fits one model several times, for epochs that do not add up to those of its key."""
    may_stop: bool = False
    """Whether its framework stops the training early."""
    problem: str | None = None
    """Why a training that was seen cannot be steered."""

    @property
    def weighs_by_batches(self) -> bool:
        """Whether the `num-examples` of its training replies goes by batches."""
        return "train" in self.phases and self.phases["train"].sized_by is not None

    @contextmanager
    def steering(
        self,
        folder: Path,
        phase: Phase,
        sizes: Mapping[Phase, int],
        indices: Mapping[Phase, Indices],
        values: Mapping[str, Any],
        on_done: Callable[[], None],
        is_work: bool,
    ) -> Iterator[dict[int, int]]:
        """Give one call a client's samples and `values`. Yields the new size of its samples, by the old one.

        A call that `is_work` has a model to train or evaluate.
        """
        settings = {name: value for name, value in values.items() if name != EPOCHS.field or self.sets_epochs}
        with uses.holding(uses.overrides, settings if phase == "train" else None):
            if phase not in sizes:
                yield {}
                return
            rows = {
                part: with_held_out(indices[part], size, self.phases[part].held_out) for part, size in sizes.items()
            }
            cuts = [cut for cut in self.phases[phase].cuts if cut.phase in sizes]
            by_batches = self.phases[phase].sized_by is not None
            narrowing = Narrowing(folder, cuts, sizes, rows, self.phases[phase].recounts, on_done)
            full_batch = self.phases[phase].full_batch
            full_batch = values.get(BATCH_SIZE.field, full_batch) if full_batch else 0
            with narrowing.active(), _noting_no_full_batch(len(rows[phase]), full_batch):
                yield {} if by_batches else {sizes[phase]: len(rows[phase])}
            # Any other reply shows this by its count.
            if by_batches and is_work and all(cut.phase != phase for cut in narrowing.made):
                line = next(cut.spot.line for cut in cuts if cut.phase == phase)
                raise ReplayError(
                    f"The client did not get its planned samples: this call did not hold its data set at {line.file}, "
                    f"line {line.number}, as the first did. Load it alike in every round, or use `assignment`."
                )


@contextmanager
def _noting_no_full_batch(samples: int, full_batch: int) -> Iterator[None]:
    """Add the likely cause to the app's exception, if its `samples` do not fill a batch."""
    try:
        yield
    except Exception as error:
        if samples < full_batch:
            error.add_note(
                f"The client has {counted(samples, 'sample')} for this call, and the app drops a batch of fewer than "
                f"{full_batch:,}. Raise --scale, or give the app a smaller batch size."
            )
        raise


def trained(size: int, held_out: float) -> int:
    """On how many of `size` samples Keras trains."""
    return math.floor(size * (1.0 - held_out))


def with_held_out(rows: Indices, size: int, held_out: float) -> Indices:
    """`rows`, and after them as many of the samples that nobody trains on as the framework will set aside."""
    if not held_out:
        return rows
    total = len(rows)
    while trained(total, held_out) < len(rows):
        total += 1
    spare = np.roll(np.arange(trained(size, held_out), size), int(rows.sum()))
    return np.concatenate([rows, np.resize(spare, total - len(rows))])


class Watch:
    """What one rehearsed call held and did."""

    def __init__(self, phase: Phase, sized_by: Spot | None = None) -> None:
        self.phase, self.sized_by = phase, sized_by
        self.uses: list[Use] = []
        self.sightings: list[Sighting] = []
        self.weight: Any = None

    @contextmanager
    def active(self, survey: Survey | None) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(listening(self.uses))
            stack.enter_context(uses.holding(uses.overrides, {EPOCHS.field: 1}))
            if survey:
                self.sightings = survey.sightings
                stack.enter_context(survey.active())
            yield

    def take(self, reply: Message | None) -> None:
        self.weight = compat.weight_of(reply) if reply is not None and reply.has_content() else None

    def use(self) -> Use | None:
        """The framework's training or evaluation, if it was seen in full."""
        use = main_use(self.phase, self.uses, self.weight)
        return use if use and use.size and not use.partial else None

    def size(self) -> int | None:
        """How many samples the call had: by the table that it is `sized_by`, the framework, or else the reply."""
        if self.sized_by:
            return next((one.size for one in self.sightings if one.spot == self.sized_by), None)
        use = self.use()
        if use is None:
            return int(self.weight) if self.weight else None
        if not use.held_out:
            return use.size
        return next((one.size for one in self.sightings if trained(one.size, use.held_out) == use.size), None)

    def labels(self) -> SampleSet | None:
        """The labels that a classifier was given."""
        use = self.use()
        if use is None or not use.classifies or use.targets is None:
            return None
        samples = make_sample_set(len(use.targets), use.targets)
        return samples if samples.labels else None


class ArrayReader:
    """Reads the samples that one rehearsed call holds, if their place is known, and calls `stop` once it has them."""

    def __init__(self, arrays: Arrays, phase: Phase, folder: Path, stop: Callable[[], None]) -> None:
        self._arrays, self._stop = arrays.phases.get(phase), stop
        sized_by = self._arrays.sized_by if self._arrays else None
        self._survey, self._watch = Survey(folder, self._on_sighting), Watch(phase, sized_by)
        cuts = self._arrays.cuts if self._arrays else ()
        self._first = next((cut.spot for cut in cuts if cut.phase == phase), None)
        # Where one function handles the samples of both phases, only the end of the call tells which were which.
        self._is_shared = any(cut.spot == self._first and cut.phase != phase for cut in cuts)

    def watching(self) -> AbstractContextManager[None]:
        return self._watch.active(self._survey) if self._arrays else nullcontext()

    def found(self, reply: Message | None) -> dict[Phase, SampleSet]:
        self._watch.take(reply)
        samples = self._samples()
        return {self._watch.phase: samples} if samples else {}

    def _on_sighting(self, sighting: Sighting) -> None:
        if self._arrays is None or self._is_shared or self._arrays.labels_in_call:
            return
        source = self._arrays.labels
        if sighting.spot in (self._first, *((source.spot, source.positions) if source else ())) and self._samples():
            self._stop()

    def _samples(self) -> SampleSet | None:
        sizes = [one.size for one in self._survey.sightings if one.spot == self._first]
        size = self._watch.size() if self._is_shared else next(iter(sizes), None)
        return samples_of(self._arrays, self._watch, size) if self._arrays and size else None


def samples_of(arrays: PhaseArrays, watch: Watch, size: int) -> SampleSet | None:
    """The `size` samples of a watched call, of which those that the framework holds out are not dealt."""
    samples: SampleSet | None = make_sample_set(size)
    if arrays.labels:
        samples = arrays.labels.read(watch.sightings, size)
    elif arrays.labels_in_call:
        samples = watch.labels()
        samples = samples and replace(samples, size=size, codes=np.resize(samples.codes, size))
    return samples and replace(samples, rows=np.arange(trained(size, arrays.held_out)))


def label_source(watch: Watch, own: Sequence[Sighting]) -> LabelSource | None:
    """The first of the samples' `own` tables that has their labels.

    They are known by their counts where a framework was given them, and by their name where none was.
    """
    wanted, use = watch.labels(), watch.use()
    if wanted is None and use is not None and not use.classifies:
        return None
    if wanted is None:  # The two halves of an even split differ only in their names.
        other = "test" if watch.phase == "train" else "train"
        own = sorted(own, key=lambda one: one.spot.path[-1] == other)
    for source, size, values in _columns(own, watch.sightings if wanted else ()):
        if wanted is None:
            name = str(source.spot.path[-1] if source.column is None else source.column)
            is_named = _LABEL_WORDS.intersection(re.split(r"[^a-z]+", name.lower()))
            if is_named and 0 < len(make_sample_set(size, values).labels or ()) <= size / 2:
                return source
        elif make_sample_set(wanted.size, values[: wanted.size]).counts() == wanted.counts():
            return source
    return None


def _columns(own: Sequence[Sighting], others: Sequence[Sighting]) -> Iterator[tuple[LabelSource, int, Any]]:
    """Each column of the `own` tables, and then of the `others` at the positions that an own one may hold."""
    firsts = {id(one.table): one for one in reversed(own)}
    distinct = [one for one in own if firsts[id(one.table)] is one]
    for one in distinct:
        for name, values in tables.columns(one.table):
            yield LabelSource(one.spot, name), one.size, values
    for one in distinct:
        if isinstance(one.table, np.ndarray) and one.table.ndim == 1 and one.table.dtype.kind in "iu":
            beside = [other for other in others if other.spot.line == one.spot.line and other.size > one.table.max()]
            for other in beside:
                for name, values in tables.columns(other.table):
                    yield LabelSource(other.spot, name, one.spot), one.size, values[one.table]
