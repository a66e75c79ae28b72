"""Where each client's samples lie in each class of the data set."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from tracekit.format.columns import Ints
from tracekit.format.encoding import offsets_of
from tracekit.planning.assignments import Share
from tracekit.planning.rounding import entry_rows


def run_starts(labels: Ints, lengths: Ints) -> Ints:
    """Where each run begins when those of one label are laid end to end, in the order given."""
    entries = np.bincount(labels)
    # NumPy sorts narrow integers by radix.
    order = np.argsort(labels.astype(np.min_scalar_type(len(entries))), kind="stable")
    before, starts = offsets_of(lengths[order]), np.empty(len(labels), np.int64)
    starts[order] = before[:-1] - np.repeat(before[offsets_of(entries)[:-1]], entries)
    return starts


@dataclass(frozen=True, eq=False)
class Shares:
    """One split's samples, for each row of a roster."""

    counts: csr_array
    starts: Ints
    """For each stored count, where its run begins."""
    totals: Ints
    """The samples that each class must have for no two runs to overlap."""

    def of(self, row: int, classes: Sequence[str]) -> Share:
        span = slice(*self.counts.indptr[row : row + 2])
        runs = zip(self.starts[span].tolist(), self.counts.data[span].tolist(), strict=True)
        return dict(zip((classes[label] for label in self.counts.indices[span]), runs, strict=True))


def lay_out(counts: csr_array, places: Ints) -> Shares:
    """Give each client one run in each class, in the order of `places`, which a client's rows have in common.

    The run is as long as the most that the client ever holds, so it keeps its samples when others' counts change.
    """
    counts = counts.sorted_indices()
    cells = places[entry_rows(counts)] * counts.shape[1] + counts.indices
    order = np.argsort(cells, kind="stable")
    new = np.diff(cells[order], prepend=-1) > 0
    lengths = np.maximum.reduceat(counts.data[order], np.flatnonzero(new))
    labels = counts.indices[order][new]
    starts = np.empty(len(cells), np.int64)
    starts[order] = run_starts(labels, lengths)[np.cumsum(new) - 1]
    return Shares(counts, starts, np.bincount(labels, lengths, counts.shape[1]).astype(np.int64))
