"""Which of a trace's counts are exact, and which are only a lower bound or a noisy estimate."""

import numpy as np
from numpy.typing import NDArray

from tracekit.format.columns import Ints, Mask, Numbers, Table, Text, expect

EXACT, AT_LEAST, ABOUT = range(3)
DOUBTFUL = ("partial", "suppressed", "noised", "unverified")
WORDS, SIGNS = ("", "at least", "about"), ("", "≥", "~")


def has_origin(clients: Table, field: str, *wanted: str) -> Mask:
    """For each client, whether its value of `field` was obtained in one of the `wanted` ways."""
    origins, found = clients.maps("origins"), np.zeros(len(clients), bool)
    ways = expect(origins.values, Text)
    if field in origins.keys.names and set(wanted).intersection(ways.names):
        found[origins.owners[origins.keys.equals(field) & (ways.positions_in(wanted) >= 0)]] = True
    return found


def doubts_of(clients: Table, field: str) -> Ints:
    """For each client, `EXACT`, `AT_LEAST` or `ABOUT`, by the origin of its value of `field`."""
    bounded = has_origin(clients, field, "partial", "suppressed")
    return np.where(has_origin(clients, field, "noised"), ABOUT, bounded * AT_LEAST)


def count_totals(clients: Table, field: str, volume_field: str) -> tuple[NDArray[np.float64], Ints]:
    """The sum of each client's label counts, NaN if it has none, and the doubt about those counts."""
    counts, volume = clients.maps(field), clients.numbers(volume_field).floats()
    sums = np.bincount(counts.owners, expect(counts.values, Numbers).floats(), len(clients))
    totals, doubts = np.where(counts.mask, sums, np.nan), doubts_of(clients, field)
    # Lower bounds that add up to the exact volume leave nothing out.
    whole = (totals == volume) & ~has_origin(clients, volume_field, *DOUBTFUL)
    return totals, np.where(~counts.mask | (whole & (doubts == AT_LEAST)), EXACT, doubts)
