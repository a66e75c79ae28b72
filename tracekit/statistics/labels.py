"""The clients' label mixes, kept sparse: a fleet can have many clients and many labels, but not many of each pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracekit.format.columns import Ints, Numbers, expect
from tracekit.format.trace import Trace
from tracekit.statistics.doubts import DOUBTFUL, EXACT, count_totals, has_origin

Floats = NDArray[np.float64]


def sums(groups: Ints, values: Floats, length: int) -> Floats:
    """The sum of `values` in each of `length` groups."""
    return np.bincount(groups, values, length).astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False)
class Mixes:
    """One entry for each label that a client has, in the order of the clients."""

    names: Sequence[str]
    owners: Ints
    labels: Ints
    """Each entry's position in `names`."""
    shares: Floats
    weights: Floats
    """Each client's volume, and 0 for one whose mix is unknown or empty."""
    doubts: Ints
    """For each client, whether its counts are exact. If not, its mix is an estimate, and it may have other labels."""
    counted: Floats
    """The share of each client's samples that its counts cover: below 1 if some are known to be suppressed."""

    @property
    def estimated(self) -> int:
        """How many of the mixes are estimates."""
        return int(np.count_nonzero(self.doubts[self.weights > 0]))

    @cached_property
    def pooled(self) -> Floats:
        """The mix of all clients' samples together."""
        samples = sums(self.labels, self.shares * self.weights[self.owners], len(self.names))
        return samples / (samples.sum() or 1)

    @cached_property
    def distances(self) -> Floats:
        """Each client's total-variation distance from the pooled mix, and NaN for one that has no mix."""
        # The excesses alone make up the distance, and a client has none in a label that it lacks.
        excess = np.maximum(self.shares - self.pooled[self.labels], 0)
        return np.where(self.weights > 0, sums(self.owners, excess, len(self.weights)).round(12), np.nan)

    @property
    def skew(self) -> float | None:
        held = self.weights > 0
        return float(np.average(self.distances[held], weights=self.weights[held])) if held.any() else None

    @cached_property
    def ranked(self) -> Ints:
        """The labels that anyone has, the commonest first, and by name among equals."""
        held = np.flatnonzero(self.pooled).tolist()
        shares = self.pooled.round(12).tolist()
        return np.array(sorted(held, key=lambda label: (-shares[label], self.names[label])), np.int64)

    def of(self, client: int) -> dict[str, float]:
        """One client's shares, by label."""
        entries = slice(*np.searchsorted(self.owners, [client, client + 1]))
        labels, shares = self.labels[entries].tolist(), self.shares[entries].tolist()
        return {self.names[label]: share for label, share in zip(labels, shares, strict=True)}


def mixes_of(trace: Trace) -> Mixes:
    """The training mixes that the clients start with."""
    column, volume = trace.client_table.maps("label_counts"), trace.client_table.numbers("volume")
    owners, counts = column.owners, expect(column.values, Numbers).values
    held = (counts > 0) & column.mask[owners]
    owners, counts = owners[held], counts[held].astype(np.float64)
    totals = sums(owners, counts, len(column))
    _, doubts = count_totals(trace.client_table, "label_counts", "volume")
    outdone = (doubts == EXACT) & has_origin(trace.client_table, "volume", *DOUBTFUL)
    # Partial or noised counts give the mix, but not how much the client holds.
    weights = np.where(volume.mask & ~outdone & (totals > 0), volume.values, totals)
    suppressed = has_origin(trace.client_table, "label_counts", "suppressed") & (weights > totals)
    counted = np.divide(totals, weights, out=np.ones(len(column)), where=suppressed)
    return Mixes(column.keys.names, owners, column.keys.codes[held], counts / totals[owners], weights, doubts, counted)


def label_skew(trace: Trace) -> float | None:
    """The volume-weighted total-variation distance of the clients' label mixes from the pooled mix.

    It is 0 when all have the same mix, near 1 when no two share a label, and None when no client gives counts.

    >>> label_skew(Trace([{"id": "a", "label_counts": {"cat": 5}}, {"id": "b", "label_counts": {"dog": 5}}]))
    0.5
    """
    return mixes_of(trace).skew
