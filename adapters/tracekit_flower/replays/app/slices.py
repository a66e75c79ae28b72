"""Whether an app's partitions are slices of one data set, judged by the samples that its clients load."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tracekit.schema import Phase
from tracekit_flower.replays.app.array_contents import ArrayContents
from tracekit_flower.replays.app.loading import DATA_SEED, reseed
from tracekit_flower.replays.app.rehearsal import Rehearsal, SampleSets, SavedCall
from tracekit_flower.replays.app.samples import LabelReader, SampleSet

if TYPE_CHECKING:
    from tracekit_torch.steering.membership import LabelledDataset, WholeData

MOST_COMPARED = 16
_BY_CHANCE = 1e-6


def clients_to_compare(partitions: Sequence[int]) -> list[int]:
    """A client of each partition. Of many partitions: the first, the last, and some between, both odd and even."""
    clients = {partition: client for client, partition in reversed(list(enumerate(partitions)))}
    numbers = sorted(clients)
    if len(numbers) > MOST_COMPARED:
        starts = np.linspace(0, len(numbers) - 2, MOST_COMPARED // 2).astype(int).tolist()
        numbers = [numbers[start + step] for start in starts for step in (0, 1)]
    return [clients[number] for number in reversed(numbers)]


class _Missing(NamedTuple):
    """How many of a partition's samples were looked for in the whole, and how many of those were missing."""

    size: int
    missing: int


class Comparison:
    """Compares partitions, one by one, with the whole data. `whole_of` rehearses a client as a fleet of one."""

    def __init__(
        self, whole_of: Callable[[int], Rehearsal], calls: Sequence[SavedCall], reader: LabelReader, count: int
    ) -> None:
        self._whole_of, self._calls, self._reader, self._count = whole_of, calls, reader, count
        self._whole_arrays: ArrayContents | None = None
        self.saw_arrays = False
        """Whether the contents of arrays were compared."""
        self._whole: Rehearsal | None = None
        self._whole_data: WholeData | None = None
        self._overlaps: dict[Phase, list[_Missing]] = {"train": [], "evaluate": []}
        self._counts: list[Counter[str]] = []
        self._first_is_whole = self._foreign = False
        self.same_labels = True
        """Whether each partition gave `assignment` the labels of the whole."""

    def add(self, client: int, partition: int, rehearsal: Rehearsal) -> None:
        whole = self._whole_of(client)
        own_sets, whole_sets = rehearsal.labelled(self._reader), whole.labelled(self._reader)
        self._compare_samples(rehearsal, whole)
        assigned = whole_sets.keys() - whole.loaded().keys()
        if not assigned:
            return
        is_whole = all(whole_sets[phase].same_labels(own_sets.get(phase)) for phase in assigned)
        self.same_labels &= is_whole
        self._first_is_whole |= is_whole and partition == 0 and self._count > 1
        own, everything = _label_counts(own_sets), _label_counts(whole_sets)
        self._counts.append(own)
        total = sum(self._counts, Counter[str]())
        is_all = len(self._counts) == self._count and len(whole_sets) == 2 and total.total() == everything.total()
        self._foreign |= not own <= everything or (is_all and total != everything)
        # Flower Datasets hands every partition the whole split, and each client then prepares it in its own way.
        if whole.arrays.phases and not self._foreign and not (is_whole and "flwr_datasets" in whole.project.libraries):
            self._compare_arrays(rehearsal, whole)

    def are_slices(self) -> bool:
        if self._foreign or (self._first_is_whole and not self.same_labels):
            return False
        # An app that splits each partition again may hold out of the whole what a partition trains on. That leaves
        # a minority of the samples missing, and the same share of every partition.
        training = self._overlaps["train"]
        if sum(each.missing for each in training) > sum(each.size for each in training) / 2:
            return False
        return all(map(_miss_alike, self._overlaps.values()))

    def _compare_samples(self, rehearsal: Rehearsal, whole: Rehearsal) -> None:
        if not whole.loaded():
            return
        from tracekit_torch.steering.membership import WholeData

        own_sets, whole_sets = rehearsal.labelled(self._reader), whole.labelled(self._reader)
        is_same = all(_is_same(own_sets.get(phase), samples) for phase, samples in whole_sets.items())
        if is_same and "flwr_datasets" in whole.project.libraries:  # It hands every partition the whole split.
            for phase, samples in own_sets.items():
                self._overlaps[phase].append(_Missing(samples.size, 0))
            return
        parts, wholes = self._samples(rehearsal), self._samples(whole)
        with rehearsal.entered():
            if whole is not self._whole or self._whole_data is None:
                self._whole, self._whole_data = whole, WholeData(wholes, partial(reseed, DATA_SEED))
            for phase in parts.keys() & wholes.keys():
                overlap = self._whole_data.overlap(phase, parts[phase])
                self._overlaps[phase].append(_Missing(overlap.size, overlap.missing))
                self._foreign |= overlap.changed

    def _compare_arrays(self, rehearsal: Rehearsal, whole: Rehearsal) -> None:
        if whole is not self._whole or self._whole_arrays is None:
            self._whole, self._whole_arrays = whole, ArrayContents(whole, self._calls, whole.labelled(self._reader))
        own = ArrayContents(rehearsal, self._calls, rehearsal.labelled(self._reader))
        for phase, missing in own.missing_from(self._whole_arrays).items():
            self._overlaps[phase].append(_Missing(len(own.samples[phase]), missing))
            self.saw_arrays = True
        self._foreign |= not own.prepares_like(self._whole_arrays)

    def _samples(self, rehearsal: Rehearsal) -> "Mapping[Phase, LabelledDataset]":
        from tracekit_torch.steering.membership import LabelledDataset

        sets = rehearsal.labelled(self._reader)
        return {
            phase: LabelledDataset(data.dataset, sets[phase].each_label()) for phase, data in rehearsal.loaded().items()
        }


def _is_same(own: SampleSet | None, whole: SampleSet) -> bool:
    return own is not None and own.digest == whole.digest and whole.same_labels(own) and whole.labels is not None


def _label_counts(sets: SampleSets) -> Counter[str]:
    return Counter(label for samples in sets.values() for label in samples.each_label())


def _miss_alike(overlaps: Sequence[_Missing]) -> bool:
    """Whether chance explains the differences between the partitions' shares of missing samples."""
    size, missing = sum(each.size for each in overlaps), sum(each.missing for each in overlaps)
    if missing in (0, size):
        return True
    from scipy.stats import hypergeom

    for each in overlaps:
        drawn = hypergeom(size, missing, each.size)
        if min(drawn.cdf(each.missing), drawn.sf(each.missing - 1)) < _BY_CHANCE:
            return False
    return True
