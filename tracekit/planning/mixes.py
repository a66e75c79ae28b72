"""The labels factor: how many samples of each label each row trains and is evaluated on, and which ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array, vstack

from tracekit.format.columns import Ints, Mask
from tracekit.format.encoding import offsets_of
from tracekit.planning import rounding
from tracekit.planning.assignments import Share
from tracekit.planning.fleet import Fleet
from tracekit.planning.labels import Supply
from tracekit.planning.rounding import Floats, blocks, entry_rows, placed, places_in_runs, row_sums
from tracekit.planning.scalars import unknown_note, volumes
from tracekit.seeds import derive_seed

# An 80/20 split, for a client whose evaluation data was not recorded.
EVALUATION_RATIO = 0.25


@dataclass(frozen=True, eq=False)
class LabelWeights:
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


def training_mixes(
    fleet: Fleet, sizes: Ints, supply: Supply, mode: str | None, seed: int
) -> tuple[LabelWeights, list[str]]:
    """The mixes under `mode`: "exact", "distinct", or `None` for the factor turned off. Also notes."""
    recorded = _with_suppressed(fleet, _widened(fleet.counts, supply))
    pooled, notes = _pool(recorded, fleet.values["volume"], fleet), []
    if not pooled.any():
        pooled = np.ones(len(supply.classes)) if supply.train is None else supply.train.astype(np.float64)
    instead = "the pooled mix" if fleet.counts.nnz else "the data set's own mix"
    if mode is None:
        notes = [] if fleet.counts.nnz else [f"The trace has no label counts: every client gets {instead}."]
        return LabelWeights(_only(recorded, np.zeros(len(sizes), bool)), pooled), notes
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
    return LabelWeights(own, pooled), notes + unknown_note(fleet, ~_filled(own) & (sizes > 0), "labels", instead)


def evaluation_counts(
    fleet: Fleet,
    mixes: LabelWeights,
    train: csr_array,
    supply: Supply,
    scale: float,
    seed: int,
    *,
    volume: bool,
    exact: bool,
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
    return LabelWeights(own, pooled).counts(sizes, fleet.roster.owner, seed)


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


def spread_evenly(sizes: Ints, distinct: Ints, supply: Ints | None, labels: int, seed: int) -> csr_array:
    """Algorithm 1 of Nygård's thesis: each client's samples, spread evenly over `distinct` random labels.

    Clients take their turns in order. One that finds a label used up is topped up at the end, at random, from what
    nobody took. Unlike in the thesis, a `supply` that is too small for the whole fleet is stretched to fit it.
    `None` is a supply that never runs out.
    """
    distinct = np.minimum(np.clip(distinct, 1, labels), sizes)
    chosen = _draw(distinct, labels, np.random.default_rng(derive_seed(seed, "distinct")))
    rows = np.repeat(np.arange(len(sizes)), distinct)
    share, extra = np.divmod(sizes[rows], distinct[rows])
    wanted = share + (places_in_runs(distinct) < extra)
    if supply is None or not len(rows):
        return csr_array((wanted, (rows, chosen)), shape=(len(sizes), labels))
    supply = np.ceil(supply * max(1, sizes.sum() / supply.sum())).astype(np.int64)
    granted = np.clip(supply[chosen] - run_starts(chosen, wanted), 0, wanted)
    left = supply - np.bincount(chosen, granted, labels).astype(np.int64)
    short = np.repeat(rows, wanted - granted)
    picks = np.random.default_rng(derive_seed(seed, "top-up")).choice(left.sum(), len(short), replace=False)
    top_up = np.searchsorted(np.cumsum(left), picks, side="right")
    cells = (np.concatenate([rows, short]), np.concatenate([chosen, top_up]))
    counts = csr_array((np.concatenate([granted, np.ones_like(short)]), cells), shape=(len(sizes), labels))
    counts.eliminate_zeros()
    return counts


def _draw(numbers: Ints, labels: int, generator: np.random.Generator) -> Ints:
    """`numbers[i]` different labels for each client: the first steps of a shuffle, for many clients at once."""
    parts = []
    for run in blocks(len(numbers), labels):
        clients, most = np.arange(len(numbers[run])), int(numbers[run].max(initial=0))
        decks = np.tile(np.arange(labels, dtype=np.int32), (len(clients), 1))
        for step in range(most):
            others = generator.integers(step, labels, len(clients))
            decks[clients, step], decks[clients, others] = decks[clients, others], decks[clients, step]
        parts.append(decks[:, :most][np.arange(most) < numbers[run, None]])
    return np.concatenate(parts)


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
