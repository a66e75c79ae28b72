"""Whether the arrays of a partition hold samples of the whole data, and whether the app treats them alike."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from tracekit.schema import Phase
from tracekit_flower.recorder.client.frameworks.uses import hashing, holding, row_hashes
from tracekit_flower.recorder.server.messages import phase_of
from tracekit_flower.replays.app import tables
from tracekit_flower.replays.app.arrays import Watch
from tracekit_flower.replays.app.loading import DATA_SEED, reseed
from tracekit_flower.replays.app.rehearsal import Rehearsal, SampleSets, SavedCall, Stopped
from tracekit_flower.replays.app.variables import Narrowing, Sighting, Spot, Survey

_MOST_FOLLOWED = 61


class ArrayContents:
    """The inputs that the client of a `rehearsal` holds in these `calls`. `sets` has their labels."""

    def __init__(self, rehearsal: Rehearsal, calls: Sequence[SavedCall], sets: SampleSets) -> None:
        self._arrays, self._sets = rehearsal.arrays, sets
        self._rehearsal = rehearsal.without_arrays()
        self._folder = rehearsal.mirror.folder
        self._calls = {phase_of(call.unpack()[0]): call for call in calls}

    @cached_property
    def samples(self) -> dict[Phase, list[tuple[int, str]]]:
        """Each sample's hash and label, where a replay narrows them, for the phases whose inputs can be read."""
        hashes = {phase: self._first_inputs(phase) for phase in sorted(self._sets, reverse=True)}
        return {
            phase: list(zip(rows, self._sets[phase].each_label(), strict=True))
            for phase, rows in hashes.items()
            if rows
        }

    def missing_from(self, whole: "ArrayContents") -> Mapping[Phase, int]:
        """How many of the samples are not among those of `whole`."""
        known = {sample for samples in whole.samples.values() for sample in samples}
        return {phase: sum(sample not in known for sample in samples) for phase, samples in self.samples.items()}

    def prepares_like(self, whole: "ArrayContents") -> bool:
        """Whether both make the same inputs of the same samples. A scaler that is fitted on those does."""
        rows = {sample: row for row, sample in enumerate(whole.samples.get("train", ()))}
        pairs = [(row, rows[sample]) for row, sample in enumerate(self.samples.get("train", ())) if sample in rows]
        if not pairs:
            return True
        chosen = np.random.default_rng(0).permutation(np.array(pairs))[:_MOST_FOLLOWED]
        own, others = self._prepared(chosen[:, 0]), whole._prepared(chosen[:, 1])
        # Only some partitions may run a line, but then the lines after it differ too.
        return all(own[spot] == others[spot] for spot in own.keys() & others.keys())

    def _first_inputs(self, phase: Phase) -> list[int]:
        """The hashes of the first table of inputs at or after the first cut."""
        first = next(cut.spot for cut in self._arrays.phases[phase].cuts if cut.phase == phase)
        hashes: list[int] = []
        has_begun = False

        def on_sighting(sighting: Sighting) -> None:
            nonlocal has_begun
            has_begun |= sighting.spot == first
            if has_begun and sighting.size == self._sets[phase].size and not hashes:
                hashes.extend(_hashes(sighting.table))
                if hashes:
                    raise Stopped

        with suppress(Exception, Stopped), Watch(phase).active(Survey(self._folder, on_sighting)):
            self._rehearsal.play(*self._calls[phase].unpack())
        return hashes

    def _prepared(self, rows: Any) -> dict[Spot | int, list[int]]:
        """The hashes of every table of inputs that a training call makes of these rows, until it has trained.

        Those that it gives to a framework may be in no variable, and are known by the number of that use.
        """
        found: dict[Spot | int, list[int]] = {}
        watch = Watch("train")

        def on_sighting(sighting: Sighting) -> None:
            if any(use.size == len(rows) for use in watch.uses):
                raise Stopped
            if sighting.size == len(rows):
                found[sighting.spot] = _hashes(sighting.table)

        cuts = [cut for cut in self._arrays.phases["train"].cuts if cut.phase == "train"]
        sizes: dict[Phase, int] = {"train": self._sets["train"].size}
        survey = Survey(self._folder, on_sighting)
        narrowing = Narrowing(self._folder, cuts, sizes, {"train": rows}, False, partial(reseed, DATA_SEED))
        with suppress(Exception, Stopped), holding(hashing, True), watch.active(None), narrowing.surveyed(survey):
            self._rehearsal.play(*self._calls["train"].unpack())
        for number, use in enumerate(watch.uses):
            found[number] = use.rows or _hashes(use.source)
        return found


def _hashes(table: Any) -> list[int]:
    """One for each row, or none if the table holds no inputs."""
    with suppress(Exception):
        inputs = tables.inputs(table)
        return [] if inputs is None else row_hashes(inputs)
    return []
