"""Finding where an app without a DataLoader holds its samples.

A table is a client's if it has as many rows as the app trains or evaluates on, both when the app loads all the data and
when it loads one partition. Such tables are narrowed as early as works, so that the app scales and counts only the
client's samples. What works is tried out on two random choices of rows.

Where no framework is seen and the reply goes by batches, the samples are the Hugging Face data set whose length the
reply follows.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tracekit.planning.factors import EPOCHS
from tracekit.schema import Phase
from tracekit.wording import counted
from tracekit_flower.recorder.client.frameworks.inference import trainings
from tracekit_flower.replays.app import tables
from tracekit_flower.replays.app.arrays import Arrays, PhaseArrays, Watch, label_source, samples_of, with_held_out
from tracekit_flower.replays.app.assignment import Indices
from tracekit_flower.replays.app.rehearsal import Rehearsal, SavedCall
from tracekit_flower.replays.app.samples import SampleSet
from tracekit_flower.replays.app.variables import Cut, Narrowing, Sighting, Spot, Survey
from tracekit_flower.replays.app.weighing import MOST_BATCH, Weighing, full_batch, weighings

_MOST_STARTS = 8
_TRIAL_SIZES = (211, 307)
_NO_TABLE = "it trains on {} without a PyTorch DataLoader, and holds them in no variable that can be narrowed"


def find_arrays(first: Rehearsal, calls: Mapping[Phase, SavedCall], volumes_are_weights: bool) -> Arrays:
    """Where the app holds its samples.

    `first` has made the `calls` before. So what the app does only once, to fill a cache, is not narrowed.
    `volumes_are_weights` is for a trace whose volumes are only what its clients' replies said.
    """
    training = _surveyed(first, "train", calls["train"])
    if training is None or not (trainings(training.uses, training.weight) or "flwr_datasets" in first.project.imports):
        return Arrays()
    may_stop = any(use.may_stop for use in training.uses)
    adds_epochs = _adds_epochs(training, _configured_epochs(first, calls["train"]))
    arrays = Arrays(
        sets_epochs=_sets_epochs(first, calls["train"], training), adds_epochs=adds_epochs, may_stop=may_stop
    )
    watches: dict[Phase, Watch] = {"train": training}
    if "evaluate" in calls and (evaluation := _surveyed(first, "evaluate", calls["evaluate"])):
        watches["evaluate"] = evaluation
    search = _Search(first, calls, watches, volumes_are_weights)
    search.size_by_batches([phase for phase, watch in watches.items() if not _holds_as_many_as_it_says(watch)])
    if not (size := training.size()):
        return replace(arrays, problem="its reply has no `num-examples` that tells how many samples it trains on")
    phases = search.narrowable()
    # All of the data may happen to fill its last batch, so that the reply only seemed to count the samples.
    failed = [phase for phase, watch in watches.items() if phase not in phases and _holds_as_many_as_it_says(watch)]
    if search.size_by_batches(failed):
        phases = search.narrowable()
    if "train" not in phases:
        return replace(arrays, problem=_NO_TABLE.format(counted(size, "sample")))
    return replace(arrays, phases=phases)


class _Search:
    """Looks for the samples in the `watches` of these `calls`."""

    def __init__(
        self,
        first: Rehearsal,
        calls: Mapping[Phase, SavedCall],
        watches: Mapping[Phase, Watch],
        volumes_are_weights: bool,
    ) -> None:
        self._first, self._calls, self._watches = first, calls, watches
        self._volumes_are_weights = volumes_are_weights
        self._rehearsal = partial(Rehearsal, first.project, first.mirror, first.configs, 0)
        self._weighings: dict[Phase, list[Weighing]] = {}

    def narrowable(self) -> dict[Phase, PhaseArrays]:
        """The first way to narrow that works, for each phase that has one."""
        watches = self._watches
        sizes = {phase: size for phase, watch in watches.items() if (size := watch.size())}
        member = partial(self._rehearsal, alone=False, partitioned=True)
        surveys = {phase: _surveyed(member(), phase, self._calls[phase], watches[phase].sized_by) for phase in sizes}
        in_fleet = {phase: survey for phase, survey in surveys.items() if survey}
        found = {
            phase: self._working(watches[phase], sizes, in_fleet, self._weighings.get(phase, ())) for phase in sizes
        }
        return {phase: arrays for phase, arrays in found.items() if arrays}

    def size_by_batches(self, phases: Sequence[Phase]) -> bool:
        """Size each phase by the smallest data set whose batches its reply goes by. Returns whether any has one."""
        for phase in phases:
            watch = self._watches[phase]
            if watch.use() or not watch.weight:
                continue
            epochs = _configured_epochs(self._first, self._calls[phase])
            for size, spot in sorted(_data_sets(watch).items()):
                possible = weighings(size, watch.weight, epochs)
                if self._volumes_are_weights:  # If the reply counts the batches themselves, so does the trace.
                    possible = [one for one in possible if one.counts_samples]
                sized = copy(watch)
                sized.sized_by = spot
                if possible and self._working(sized, {phase: size}, {}, possible):
                    watch.sized_by, self._weighings[phase] = spot, possible
                    break
        return any(phase in self._weighings for phase in phases)

    def _working(
        self, watch: Watch, sizes: Mapping[Phase, int], in_fleet: Mapping[Phase, Watch], possible: Sequence[Weighing]
    ) -> PhaseArrays | None:
        choices = _choices(watch, _clients_tables(watch, sizes, in_fleet))
        check = _NarrowingCheck(self._rehearsal, self._calls[watch.phase], watch, sizes, possible)
        return next(filter(None, map(check.run, choices)), None)


def _surveyed(rehearsal: Rehearsal, phase: Phase, call: SavedCall, sized_by: Spot | None = None) -> Watch | None:
    watch = Watch(phase, sized_by)
    with suppress(Exception), watch.active(Survey(rehearsal.mirror.folder)):
        watch.take(rehearsal.play(*call.unpack()))
        return watch
    return None


def _holds_as_many_as_it_says(watch: Watch) -> bool:
    """Whether a table has as many rows as the reply's `num-examples`. A list may be one of batches or of losses."""
    found = (one.table for one in watch.sightings if one.size == watch.weight)
    return any(type(table) is not list and not tables.holds_batches(table) for table in found)


def _data_sets(watch: Watch) -> dict[int, Spot]:
    """For each size of a data set of samples, the first spot that holds one of that size and of no other."""
    found = [one for one in watch.sightings if tables.is_data_set(one.table) and not tables.holds_batches(one.table)]
    sizes_at = Counter(spot for spot, _ in {(one.spot, one.size) for one in found})
    return {one.size: one.spot for one in reversed(found) if sizes_at[one.spot] == 1}


def _clients_tables(
    watch: Watch, sizes: Mapping[Phase, int], in_fleet: Mapping[Phase, Watch]
) -> list[tuple[Sighting, Phase]]:
    """The sightings of tables that are a client's own, each with the phase whose samples it holds."""
    phases = {size: phase for phase, size in sizes.items()} | {sizes[watch.phase]: watch.phase}
    found = [(one, phases[one.size]) for one in watch.sightings if one.size in phases]
    if watch.phase not in in_fleet:
        return found
    smaller = {phase: it.size() for phase, it in in_fleet.items()}
    seen = {(one.spot, one.size) for one in in_fleet[watch.phase].sightings}
    return [(one, phase) for one, phase in found if not smaller.get(phase) or (one.spot, smaller[phase]) in seen]


def _choices(watch: Watch, found: Sequence[tuple[Sighting, Phase]]) -> Iterator[PhaseArrays]:
    """Ways to narrow, from the earliest line on. Those that leave the other phase's samples whole come last."""
    use = watch.use()
    own = [(one, phase) for one, phase in found if phase == watch.phase]
    for chosen in (found, own) if len(own) < len(found) else (own,):
        for start in _starts([one for one, _ in chosen])[:_MOST_STARTS]:
            if held := [one for one, phase in chosen[start:] if phase == watch.phase]:
                source = label_source(watch, held)
                cuts = [Cut(one.spot, phase) for one, phase in chosen[start:]]
                in_call = source is None and watch.labels() is not None
                yield PhaseArrays(cuts, source, in_call, use.held_out if use else 0.0, sized_by=watch.sized_by)


def _starts(sightings: Sequence[Sighting]) -> list[int]:
    """The first position of each line that has a new table, or is in another function than the line before."""
    starts: list[int] = []
    known: set[tuple[int, str]] = set()
    start = 0
    for position, one in enumerate(sightings):
        if one.spot.line != sightings[start].spot.line:
            start = position
        if (id(one.table), one.spot.line.function) not in known and start not in starts:
            starts.append(start)
        known.add((id(one.table), one.spot.line.function))
    return starts


class _NarrowingCheck:
    """Tries whether a way to narrow makes one call of the app use exactly the chosen rows.

    `possible` are the ways in which its reply may go by batches, if it does.
    """

    def __init__(
        self,
        new_rehearsal: Callable[[], Rehearsal],
        call: SavedCall,
        whole: Watch,
        sizes: Mapping[Phase, int],
        possible: Sequence[Weighing],
    ) -> None:
        self._new_rehearsal, self._call, self._whole, self._sizes = new_rehearsal, call, whole, sizes
        self._phase, self._possible = whole.phase, possible
        self._fitting = possible
        """Those of them that fit every trial so far."""
        self._counts_whole = False
        """Whether the app's reply went on counting all samples."""

    def run(self, arrays: PhaseArrays) -> PhaseArrays | None:
        """`arrays` with only the cuts that were needed, or None if it does not work."""
        self._counts_whole = False
        working = self._twice(arrays)
        if self._counts_whole:
            return self._twice(replace(arrays, recounts=True)) or working
        return working

    def _twice(self, arrays: PhaseArrays) -> PhaseArrays | None:
        """The second call shows whether the app has kept anything of the first."""
        samples = samples_of(arrays, self._whole, self._sizes[self._phase])
        if samples is None:
            return None
        rehearsal, self._fitting = self._new_rehearsal(), self._possible
        for most in _TRIAL_SIZES:
            made = self._cuts_made(rehearsal, arrays, samples, most)
            if made is None:
                return None
            arrays = replace(arrays, cuts=made)
        return replace(arrays, full_batch=full_batch(self._fitting))

    def _cuts_made(self, rehearsal: Rehearsal, arrays: PhaseArrays, samples: SampleSet, most: int) -> list[Cut] | None:
        generator = np.random.default_rng(most)
        chosen = _some_of_each_class(samples, most, generator)
        if self._possible:  # Enough for whole batches of any size.
            chosen = np.resize(chosen, 2 * min(samples.size, MOST_BATCH) + most)
        rows = {phase: np.sort(generator.permutation(size)[: size // 2 + 1]) for phase, size in self._sizes.items()}
        rows[self._phase] = with_held_out(chosen, samples.size, arrays.held_out)
        narrowing = Narrowing(rehearsal.mirror.folder, arrays.cuts, self._sizes, rows, arrays.recounts)
        watch = Watch(self._phase)
        try:
            with watch.active(None), narrowing.active():
                watch.take(rehearsal.play(*self._call.unpack()))
        except Exception:
            return None
        if not any(cut.phase == self._phase for cut in narrowing.made):
            return None
        self._counts_whole |= watch.weight == samples.size
        if self._possible:
            self._fitting = [one for one in self._fitting if one.weight(len(chosen)) == watch.weight]
            return narrowing.made if self._fitting else None
        if self._whole.use() is None:
            return narrowing.made if watch.weight == len(chosen) else None
        if watch.weight == samples.size:  # A replay corrects that.
            watch.weight = len(rows[self._phase])
        use, labels = watch.use(), watch.labels()
        wanted = Counter(replace(samples, rows=chosen).counts())
        if use is None or use.size != len(chosen) or (labels and wanted != Counter(labels.counts())):
            return None
        return narrowing.made


def _some_of_each_class(samples: SampleSet, most: int, generator: np.random.Generator) -> Indices:
    shuffled = generator.permutation(samples.rows)
    _, firsts = np.unique(samples.codes[shuffled], return_index=True)
    return np.union1d(shuffled[firsts], shuffled[: min(most, len(shuffled) * most // (2 * max(_TRIAL_SIZES)) + 1)])


def _configs(rehearsal: Rehearsal, call: SavedCall) -> list[Any]:
    message, context = call.unpack()
    context = rehearsal.configs.context(context, 0, alone=True)
    return [context.run_config, context.node_config, *message.content.config_records.values()]


def _configured_epochs(rehearsal: Rehearsal, call: SavedCall) -> set[int]:
    keys = rehearsal.configs.keys[EPOCHS]
    values = [config[key] for config in _configs(rehearsal, call) for key in keys.among(config)]
    return {value for value in values if isinstance(value, int)}


def _adds_epochs(watch: Watch, configured: set[int]) -> bool:
    """Whether one model is fitted several times, for a total of epochs that is none of the `configured` ones."""
    main = watch.use()
    fits = [use for use in watch.uses if main and use.model is main.model and use.size == main.size]
    asked = [use.asked_epochs for use in fits if use.asked_epochs]
    return len(asked) > 1 and sum(asked) not in configured


def _sets_epochs(rehearsal: Rehearsal, call: SavedCall, watch: Watch) -> bool:
    """Whether the app trains in one call, and has no key by which it might make several."""
    keys = rehearsal.configs.keys[EPOCHS]
    if keys.named or any(keys.among(config) for config in _configs(rehearsal, call)):
        return False
    found = trainings(watch.uses, watch.weight)
    return len(found) == 1 and sum(use.kind == "fit" and use.size == found[0].size for use in watch.uses) == 1
