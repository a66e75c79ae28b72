"""The labels factor: how many samples of each label each row trains and is evaluated on."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from tracekit.format.columns import Ints, Mask
from tracekit.planning import rounding
from tracekit.planning.amounts import unknown_note, volumes
from tracekit.planning.distinct import spread_evenly
from tracekit.planning.fleet import Fleet
from tracekit.planning.rounding import Floats, placed, row_sums
from tracekit.planning.supply import Supply
from tracekit.seeds import derive_seed

# An 80/20 split, for a client whose evaluation data was not recorded.
EVALUATION_RATIO = 0.25


@dataclass(frozen=True, eq=False)
class Mixes:
    """Label weights for the rows that have their own, which are not empty, and the pooled mix for the others."""

    own: csr_array
    pooled: Floats

    def counts(self, sizes: Ints, owner: Ints, seed: int) -> csr_array:
        """Whole samples. Rows of one client that have the same mix and size get the same counts."""
        shifts = rounding.offsets(owner, derive_seed(seed, "rounding") / 2**63)
        counts = rounding.largest_remainder(self.own, sizes, shifts)
        rest = np.flatnonzero(~_filled(self.own))
        if not len(rest) or not self.pooled.any():
            return counts
        first, alike = _groups(owner[rest], sizes[rest])
        shared = rounding.pooled(self.pooled, sizes[rest[first]], shifts[rest[first]])
        return counts + placed(shared[alike], rest, len(sizes))


def training_mixes(fleet: Fleet, sizes: Ints, supply: Supply, mode: str | None, seed: int) -> tuple[Mixes, list[str]]:
    """The mixes under `mode`: "exact", "distinct", or `None` for the factor turned off. Also notes."""
    recorded = _with_suppressed(fleet, _widened(fleet.counts, supply))
    pooled, notes = _pool(recorded, fleet.values["volume"], fleet), []
    if not pooled.any():
        pooled = np.ones(len(supply.classes)) if supply.train is None else supply.train.astype(np.float64)
    instead = "the pooled mix" if fleet.counts.nnz else "the data set's own mix"
    if mode is None:
        notes = [] if fleet.counts.nnz else [f"The trace has no label counts: every client gets {instead}."]
        return Mixes(_only(recorded, np.zeros(len(sizes), bool)), pooled), notes
    counted, distinct = _filled(recorded), fleet.values["distinct_labels"]
    distinct = np.where(np.isnan(distinct) & counted, np.diff(recorded.indptr), distinct)
    exact = counted & (mode == "exact")
    own, invented = _only(recorded, exact), np.flatnonzero(~exact & (distinct > 0))
    if len(invented):
        own = own + _algorithm_1(fleet, invented, distinct, sizes, _left(supply, own, sizes), pooled > 0, seed)
        notes.append(
            f"Label counts come from the thesis's Algorithm 1 for {fleet.roster.clients_among(invented):,} of "
            f"{len(fleet.roster.ids):,} clients. It uses only how many labels each has, and loses most of the skew."
        )
        if distinct[invented].max() > (most := np.count_nonzero(pooled)):
            notes.append(f"Some clients have more distinct labels than the {most:,} that there are, and get those.")
    if inexact := fleet.roster.clients_among(exact & (fleet.values["inexact"] + fleet.values["suppressed"] > 0)):
        notes.append(
            f"Noised, partial or suppressed label counts ({inexact:,} of the clients) are fitted to the volume."
        )
    return Mixes(own, pooled), notes + unknown_note(fleet, ~_filled(own) & (sizes > 0), "labels", instead)


def evaluation_counts(
    fleet: Fleet, mixes: Mixes, train: csr_array, supply: Supply, scale: float, seed: int, *, volume: bool, exact: bool
) -> csr_array:
    """What was recorded, under the same factors as the training data. Else a sample of the client's own mix."""
    recorded, known = _widened(fleet.eval_counts, supply), fleet.values["eval_volume"]
    pooled = _pool(recorded, known, fleet) if recorded.nnz else mixes.pooled
    use = _filled(recorded) & exact
    own = _only(recorded, use) + _only(mixes.own, ~use)
    ratio, needed = EVALUATION_RATIO, fleet.values["held"] @ train
    if supply.evaluate is not None:
        present = supply.evaluate > 0
        own, pooled = csr_array(own.multiply(present[None])), pooled * present
        own.eliminate_zeros()
        limiting = present & (needed > 0)
        ratio = float(np.min(supply.evaluate[limiting] / needed[limiting], initial=ratio))
    held = row_sums(train)
    sizes: Ints = np.maximum(np.floor(held * ratio), held > 0).astype(np.int64)
    if (mean := fleet.mean(known)) is not None:
        sizes = volumes(fleet, known, mean, scale, on=volume)
    return Mixes(own, pooled).counts(sizes, fleet.roster.owner, seed)


def _filled(matrix: csr_array) -> Mask:
    return np.diff(matrix.indptr) > 0


def _only(matrix: csr_array, rows: Mask) -> csr_array:
    return placed(matrix[np.flatnonzero(rows)], np.flatnonzero(rows), len(rows))


def _widened(matrix: csr_array, supply: Supply) -> csr_array:
    return csr_array((matrix.data, matrix.indices, matrix.indptr), shape=(matrix.shape[0], len(supply.classes)))


def _groups(owner: Ints, values: Ints) -> tuple[Ints, Ints]:
    """The first row of each group with one owner and value, and each row's group."""
    kinds, codes = np.unique(values, return_inverse=True)
    return np.unique(owner * len(kinds) + codes, return_index=True, return_inverse=True)[1:]


def _pool(counts: csr_array, volume: Floats, fleet: Fleet) -> Floats:
    """The samples of each label in the whole fleet. Noised or partial counts weigh as much as their volume."""
    return (np.nan_to_num(volume) / np.maximum(row_sums(counts), 1) * fleet.values["held"]) @ counts


def _with_suppressed(fleet: Fleet, counts: csr_array) -> csr_array:
    """The listed counts are exact, so what they lack of the volume belongs to the labels that are not listed."""
    gaps = np.nan_to_num(fleet.values["volume"] - row_sums(counts)).astype(np.int64)
    rows = np.flatnonzero((fleet.values["suppressed"] > 0) & (gaps > 0) & _filled(counts))
    if not len(rows):
        return counts
    shifts, trained = rounding.offsets(fleet.roster.owner, 0.5), counts.sum(axis=0) > 0
    parts = [
        csr_array(rounding.systematic(((counts[part].toarray() == 0) & trained) * 1.0, gaps[part], shifts[part]))
        for part in (rows[run] for run in rounding.blocks(len(rows), counts.shape[1]))
    ]
    return counts + placed(vstack(parts, format="csr"), rows, counts.shape[0])


def _left(supply: Supply, own: csr_array, sizes: Ints) -> Ints | None:
    """What the clients with exact counts leave of the data set."""
    if supply.train is None:
        return None
    taken = (sizes / np.maximum(row_sums(own), 1)) @ own
    return np.maximum(supply.train - rounding.nearest(taken), 1)


def _algorithm_1(
    fleet: Fleet, rows: Ints, distinct: Floats, sizes: Ints, supply: Ints | None, usable: Mask, seed: int
) -> csr_array:
    # A client keeps its labels while their number stays the same.
    numbers, labels = distinct[rows].astype(np.int64), np.flatnonzero(usable)
    first, alike = _groups(fleet.roster.owner[rows], numbers)
    largest = np.zeros(len(first), np.int64)
    np.maximum.at(largest, alike, sizes[rows])
    made = spread_evenly(largest, numbers[first], None if supply is None else supply[labels], len(labels), seed)
    made = csr_array((made.data, labels[made.indices], made.indptr), shape=(len(first), len(usable)))
    return placed(made[alike], rows, len(sizes))
