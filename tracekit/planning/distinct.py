"""Algorithm 1 of Nygård's thesis: label counts made up from each client's volume and number of distinct labels."""

import numpy as np
from scipy.sparse import csr_array

from tracekit.format.columns import Ints
from tracekit.planning.rounding import blocks, places_in_runs
from tracekit.planning.shares import run_starts
from tracekit.seeds import derive_seed


def spread_evenly(sizes: Ints, distinct: Ints, supply: Ints | None, labels: int, seed: int) -> csr_array:
    """Each client's samples, spread evenly over `distinct` random labels.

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
