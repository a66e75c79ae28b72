"""From shares to whole samples. Each row keeps its size, and each cell stays within one sample of its share."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, vstack

from tracekit.format.columns import Ints
from tracekit.format.encoding import offsets_of

Floats = NDArray[np.float64]
_BLOCK_CELLS = 1 << 20
_GOLDEN = (5**0.5 - 1) / 2


def nearest(values: Any) -> Any:
    """The nearest whole numbers, with halves going up even when arithmetic has left them a hair short."""
    return np.floor(np.asarray(values) + 0.5 + 1e-9).astype(np.int64)


def offsets(numbers: Ints, start: float) -> Floats:
    """A point in [0, 1) for each number, such that any run of numbers covers the interval evenly."""
    return (start + numbers * _GOLDEN) % 1


def entry_rows(matrix: csr_array) -> Ints:
    """The row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def places_in_runs(lengths: Ints) -> Ints:
    """Each item's position within its run.

    >>> places_in_runs(np.array([2, 0, 3])).tolist()
    [0, 1, 0, 1, 2]
    """
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def medians(groups: Ints, values: Floats, size: int) -> Floats:
    """The median of each of `size` groups, NaN for empty ones, and one more NaN at the end."""
    rising = np.argsort(values)
    ordered = values[rising[np.sort(groups[rising] * len(values) + np.arange(len(values))) % max(len(values), 1)]]
    counts = np.bincount(groups, minlength=size + 1)
    starts, middles, some = np.cumsum(counts) - counts, np.full(size + 1, np.nan), counts > 0
    middles[some] = (ordered[(starts + (counts - 1) // 2)[some]] + ordered[(starts + counts // 2)[some]]) / 2
    return middles


def row_sums(matrix: csr_array) -> Floats:
    return matrix @ np.ones(matrix.shape[1])


def placed(matrix: csr_array, rows: Ints, height: int) -> csr_array:
    """A matrix of `height` rows that has those of `matrix` at the rising `rows`, and nothing elsewhere."""
    lengths = np.zeros(height, np.int64)
    lengths[rows] = np.diff(matrix.indptr)
    return csr_array((matrix.data, matrix.indices, offsets_of(lengths)), shape=(height, matrix.shape[1]))


def blocks(height: int, width: int) -> Iterator[slice]:
    """Runs of rows that are small enough to hold densely. There is always at least one."""
    step = max(1, _BLOCK_CELLS // max(width, 1))
    return (slice(start, start + step) for start in range(0, max(height, 1), step))


def largest_remainder(weights: csr_array, sizes: Ints, shifts: Floats) -> csr_array:
    """`sizes` samples in each row, split by that row's weights. `shifts` break ties, so no label always wins them."""
    rows, totals = entry_rows(weights), row_sums(weights)
    quotas = weights.data * (sizes / np.where(totals > 0, totals, 1))[rows]
    counts = np.floor(quotas).astype(np.int64)
    missing = np.where(totals > 0, sizes - np.bincount(rows, counts, len(sizes)), 0)
    open_ = np.flatnonzero(missing[rows] > 0)
    rows = rows[open_]
    ties = ((open_ - weights.indptr[rows]) / np.diff(weights.indptr)[rows] + shifts[rows]) % 1
    # One integer key sorts several times faster than three: the row, then the falling remainder, then the tie-breaker.
    lacking = np.rint((1 + counts[open_] - quotas[open_]) * 2**26).astype(np.int64)
    order = np.argsort(rows << 37 | lacking << 10 | (ties * 2**10).astype(np.int64), kind="stable")
    counts[open_[order]] += places_in_runs(np.bincount(rows)) < missing[rows]
    result = csr_array((counts, weights.indices.copy(), weights.indptr.copy()), shape=weights.shape)
    result.eliminate_zeros()
    return result


def systematic(weights: Floats, sizes: Ints, shifts: Floats) -> Ints:
    """Dense counts from one row of weights or a row each. Over evenly spread `shifts`, no label gains or loses."""
    ends = np.cumsum(weights, axis=-1)
    ends = ends / np.maximum(ends[..., -1:], np.finfo(float).tiny)
    edges = np.minimum(np.floor(ends * sizes[:, None] + shifts[:, None]), sizes[:, None])
    return np.diff(edges, axis=1, prepend=0).astype(np.int64)


def pooled(mix: Floats, sizes: Ints, shifts: Floats) -> csr_array:
    """Every row gets `mix`. Largest remainder would give all rows the same error, and a rare label to none of them."""
    mix, width = mix / mix.sum(), len(mix)
    # With many more labels than samples it is cheaper to find each sample's label than each label's samples.
    few = sizes * 4 < width
    small, large = np.flatnonzero(few), np.flatnonzero(~few)
    rows = np.repeat(small, sizes[small])
    points = (places_in_runs(sizes[small]) + shifts[rows]) / sizes[rows]
    labels = np.minimum(np.searchsorted(np.cumsum(mix), points, side="right"), np.flatnonzero(mix)[-1])
    dense = [csr_array(systematic(mix, sizes[large[run]], shifts[large[run]])) for run in blocks(len(large), width)]
    counts = csr_array((np.ones(len(rows), np.int64), (rows, labels)), shape=(len(sizes), width))
    counts += placed(vstack(dense, format="csr"), large, len(sizes))
    head = next(blocks(len(sizes), width))
    totals = largest_remainder(csr_array(mix[None]), sizes.sum(keepdims=True), np.zeros(1)).toarray()[0]
    evened = _even_out(counts[head].toarray(), np.outer(sizes[head], mix), counts.sum(axis=0) - totals)
    return vstack([csr_array(evened), counts[head.stop :]], format="csr")


def _even_out(counts: Ints, quotas: Floats, surplus: Ints) -> Ints:
    """Trade roundings inside rows until each label has its total, so a data set that is just enough stays enough."""
    counts, surplus, quotas = counts.T.copy(), surplus.copy(), quotas.T.copy()
    up, down = counts > quotas + 1e-6, counts < quotas - 1e-6

    def trade(giver: int, taker: int, most: int) -> None:
        rows = np.flatnonzero(up[giver] & down[taker])[:most]
        for label, step in ((giver, -1), (taker, 1)):
            counts[label, rows] += step
            surplus[label] += step * len(rows)
            up[label, rows], down[label, rows] = step > 0, step < 0

    for giver in np.flatnonzero(surplus > 0).tolist():
        while surplus[giver] > 0:
            reachable = down[:, up[giver]].any(axis=1)
            takers = np.flatnonzero(reachable & (surplus < 0))
            if not len(takers):
                # No one row can do it, but two may, by way of a third label.
                between = np.flatnonzero(reachable & up[:, down[surplus < 0].any(axis=0)].any(axis=1))
                if not len(between):
                    break
                trade(giver, between[0], 1)
                trade(between[0], np.flatnonzero(down[:, up[between[0]]].any(axis=1) & (surplus < 0))[0], 1)
            for taker in takers[: surplus[giver]]:
                trade(giver, taker, min(surplus[giver], -surplus[taker]))
    return counts.T
