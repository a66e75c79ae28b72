"""Algorithm 1 of Nygård's thesis: label counts made up from each client's volume and number of distinct labels."""

import random

import numpy as np
from scipy.sparse import csr_array

from tracekit.columns import Ints
from tracekit.planning.shares import run_starts
from tracekit.seeds import derive_seed


def spread_evenly(sizes: Ints, distinct: Ints, supply: Ints | None, labels: int, seed: int) -> csr_array:
    """Each client's samples, spread evenly over `distinct` random labels.

    Clients take their turns in order. One that finds a label used up is topped up at the end, at random, from what
    nobody took. Unlike in the thesis, a `supply` that is too small for the whole fleet is stretched to fit it.
    `None` is a supply that never runs out.
    """
    distinct = np.minimum(np.clip(distinct, 1, labels), sizes)
    draw, everything = random.Random(derive_seed(seed, "distinct")).sample, range(labels)
    chosen = np.array([label for number in distinct.tolist() for label in draw(everything, number)], np.int64)
    rows = np.repeat(np.arange(len(sizes)), distinct)
    share, extra = np.divmod(sizes[rows], distinct[rows])
    wanted = share + (np.arange(len(rows)) - np.searchsorted(rows, rows) < extra)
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
