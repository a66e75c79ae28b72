"""The fleet's numbers as distributions."""

from dataclasses import dataclass

import numpy as np

from tracekit.columns import Numbers, expect
from tracekit.statistics.labels import Floats, Mixes, sums
from tracekit.trace import Trace

TITLES = {
    "batch_size": "batch size",
    "epochs": "epochs",
    "volume": "volume",
    "distinct_labels": "distinct labels",
    "label_skew": "label skew",
    "eval_volume": "evaluation volume",
    "accumulation": "accumulation",
    "learning_rate": "learning rate",
}


@dataclass(frozen=True)
class Spread:
    """The known values of one quantity."""

    known: int
    min: float
    median: float
    mean: float
    max: float


def spread_of(values: Floats) -> Spread | None:
    """The spread of the values that are not NaN, if there are any."""
    known = values[~np.isnan(values)]
    if not known.size:
        return None
    return Spread(known.size, float(known.min()), float(np.median(known)), float(known.mean()), float(known.max()))


def client_values(trace: Trace, mixes: Mixes) -> dict[str, Floats]:
    """For each of `TITLES`, the value that each client starts with, and NaN where it is unknown."""
    table = trace.client_table
    values = {name: mixes.distances if name == "label_skew" else table.numbers(name).floats() for name in TITLES}
    for name, field in (("volume", "label_counts"), ("eval_volume", "eval_label_counts")):
        counts = table.maps(field)
        missing = np.isnan(values[name]) & counts.mask
        if missing.any():
            totals = sums(counts.owners, expect(counts.values, Numbers).floats(), len(table))
            values[name] = np.where(missing, totals, values[name])
    distinct = np.bincount(mixes.owners, minlength=len(table))
    values["distinct_labels"] = np.where(table.maps("label_counts").mask, distinct, values["distinct_labels"])
    return values


def distribution_distance(a: Floats, b: Floats) -> float | None:
    """The earth mover's distance: how far values move, on average, to turn one distribution into the other."""
    a, b = np.sort(a[~np.isnan(a)]), np.sort(b[~np.isnan(b)])
    if not a.size or not b.size:
        return None
    points = np.unique(np.concatenate([a, b]))
    below_a, below_b = (np.searchsorted(side, points[:-1], "right") / side.size for side in (a, b))
    return float(np.abs(below_a - below_b) @ np.diff(points))
