"""The fleet's numbers as distributions."""

from dataclasses import dataclass

import numpy as np

from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.statistics.doubts import ABOUT, DOUBTFUL, EXACT, SIGNS, count_totals, doubts_of, has_origin
from tracekit.statistics.labels import Floats, Mixes
from tracekit.wording import number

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


@dataclass(frozen=True)
class Figures:
    """One quantity for each client, NaN where it is unknown, and the doubt about each value."""

    values: Floats
    doubts: Ints

    def text(self, client: int, unknown: str) -> str:
        """The client's value, as `≥3` if it is a lower bound and `~3` if it is an estimate."""
        value = self.values[client]
        return unknown if np.isnan(value) else SIGNS[self.doubts[client]] + number(value)


def client_figures(trace: Trace, mixes: Mixes) -> dict[str, Figures]:
    """For each of `TITLES`, what is known of the value that each client starts with."""
    table = trace.client_table
    exact = np.full(len(table), EXACT)
    figures = {name: Figures(table.numbers(name).floats(), exact) for name in TITLES if name != "label_skew"}
    figures["label_skew"] = Figures(mixes.distances, np.where(mixes.doubts, ABOUT, EXACT))
    distinct = np.where(table.maps("label_counts").mask, np.bincount(mixes.owners, minlength=len(table)), np.nan)
    from_counts = {
        "volume": count_totals(table, "label_counts", "volume"),
        "eval_volume": count_totals(table, "eval_label_counts", "eval_volume"),
        "distinct_labels": (distinct, mixes.doubts),
    }
    for name, (derived, doubts) in from_counts.items():
        given, given_doubts = figures[name].values, doubts_of(table, name)
        unsure = has_origin(table, name, *DOUBTFUL)
        better = np.isnan(given) | (unsure & ~np.isnan(derived) & (doubts == EXACT))
        figures[name] = Figures(np.where(better, derived, given), np.where(better, doubts, given_doubts))
    return {name: figures[name] for name in TITLES}


def client_values(trace: Trace, mixes: Mixes) -> dict[str, Floats]:
    """The same for spreads and distances, in which a count that is not exact is unknown, and so NaN."""
    return {
        name: each.values if name == "label_skew" else np.where(each.doubts == EXACT, each.values, np.nan)
        for name, each in client_figures(trace, mixes).items()
    }


def distribution_distance(a: Floats, b: Floats) -> float | None:
    """The earth mover's distance: how far values move, on average, to turn one distribution into the other."""
    a, b = np.sort(a[~np.isnan(a)]), np.sort(b[~np.isnan(b)])
    if not a.size or not b.size:
        return None
    points = np.unique(np.concatenate([a, b]))
    below_a, below_b = (np.searchsorted(side, points[:-1], "right") / side.size for side in (a, b))
    return float(np.abs(below_a - below_b) @ np.diff(points))
