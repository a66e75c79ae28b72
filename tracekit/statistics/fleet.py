"""What a trace's clients start with: their values, their label mixes, and how exact each of those is.

A count is `EXACT`, `AT_LEAST` (partial or suppressed) or `ABOUT` (noised): that is its precision.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tracekit.format.columns import Ints, Mask, Numbers, Table, Text, expect
from tracekit.format.trace import Trace
from tracekit.planning.factors import SCALARS
from tracekit.wording import number

Floats = NDArray[np.float64]
EXACT, AT_LEAST, ABOUT = range(3)
_SIGNS = ("", "≥", "~")
_DOUBTFUL = ("partial", "suppressed", "noised", "unverified")

# The quantities that are plotted, and that `show` lists for each client.
SETTINGS = ("batch_size", "epochs")
AMOUNTS = ("volume", "distinct_labels", "label_skew")
# The title of every quantity that is summarized and compared. All but the label skew are fields of a profile.
TITLES = {
    name: name.replace("eval_", "evaluation ").replace("_", " ")
    for name in (*SETTINGS, *AMOUNTS, "eval_volume", "accumulation", *(scalar.field for scalar in SCALARS))
}


def label_skew(trace: Trace) -> float | None:
    """The volume-weighted total-variation distance of the clients' label mixes from the pooled mix.

    It is 0 when all have the same mix, near 1 when no two share a label, and None when no client gives counts.

    >>> label_skew(Trace([{"id": "a", "label_counts": {"cat": 5}}, {"id": "b", "label_counts": {"dog": 5}}]))
    0.5
    """
    return mixes_of(trace).skew


@dataclass(frozen=True)
class Quantity:
    """A value for each client, NaN where it is unknown, and its precision."""

    values: Floats
    precision: Ints

    def text(self, client: int, unknown: str) -> str:
        """The client's value, as `≥3` if it is a lower bound and `~3` if it is an estimate."""
        value = self.values[client]
        return unknown if np.isnan(value) else _SIGNS[self.precision[client]] + number(value)


@dataclass(frozen=True)
class FleetValues:
    """The clients' label mixes, and a quantity for each of `TITLES`."""

    mixes: "FleetMixes"
    quantities: dict[str, Quantity]

    def exact(self) -> dict[str, Floats]:
        """The values for spreads and distances, in which a count that is not exact is unknown, and so NaN."""
        return {
            name: each.values if name == "label_skew" else np.where(each.precision == EXACT, each.values, np.nan)
            for name, each in self.quantities.items()
        }

    def sample(self, most: int) -> tuple[Ints, dict[str, Quantity]]:
        """At most so many clients for a table, and the quantities that are known for any of them."""
        shown = evenly_by_volume(self.quantities["volume"].values, most)
        return shown, {name: each for name, each in self.quantities.items() if not np.isnan(each.values[shown]).all()}


def fleet_values(trace: Trace) -> FleetValues:
    """The values that the clients start with. Label counts stand in where a volume is unknown or doubtful."""
    table, mixes = trace.client_table, mixes_of(trace)
    exact = np.full(len(table), EXACT)
    found = {name: Quantity(table.numbers(name).floats(), exact) for name in TITLES if name != "label_skew"}
    found["label_skew"] = Quantity(mixes.distances, np.where(mixes.precision, ABOUT, EXACT))
    distinct = np.where(table.maps("label_counts").mask, np.bincount(mixes.owners, minlength=len(table)), np.nan)
    from_counts = {
        "volume": _count_totals(table, "label_counts", "volume"),
        "eval_volume": _count_totals(table, "eval_label_counts", "eval_volume"),
        "distinct_labels": Quantity(distinct, mixes.precision),
    }
    for name, derived in from_counts.items():
        given, unsure = found[name].values, _has_origin(table, name, *_DOUBTFUL)
        better = np.isnan(given) | (unsure & ~np.isnan(derived.values) & (derived.precision == EXACT))
        precision = np.where(better, derived.precision, _precision(table, name))
        found[name] = Quantity(np.where(better, derived.values, given), precision)
    return FleetValues(mixes, {name: found[name] for name in TITLES})


def _count_totals(clients: Table, field: str, volume_field: str) -> Quantity:
    """The sum of each client's label counts, NaN if it has none, with the precision of those counts."""
    counts, volume = clients.maps(field), clients.numbers(volume_field).floats()
    totals = np.where(counts.mask, sums(counts.owners, expect(counts.values, Numbers).floats(), len(clients)), np.nan)
    precision = _precision(clients, field)
    # Lower bounds that add up to the exact volume leave nothing out.
    whole = (totals == volume) & ~_has_origin(clients, volume_field, *_DOUBTFUL)
    return Quantity(totals, np.where(~counts.mask | (whole & (precision == AT_LEAST)), EXACT, precision))


def _precision(clients: Table, field: str) -> Ints:
    bounded = np.where(_has_origin(clients, field, "partial", "suppressed"), AT_LEAST, EXACT)
    return np.where(_has_origin(clients, field, "noised"), ABOUT, bounded)


def _has_origin(clients: Table, field: str, *wanted: str) -> Mask:
    """For each client, whether its value of `field` was obtained in one of the `wanted` ways."""
    origins, found = clients.maps("origins"), np.zeros(len(clients), bool)
    ways = expect(origins.values, Text)
    if field in origins.keys.names and set(wanted).intersection(ways.names):
        found[origins.owners[origins.keys.equals(field) & (ways.positions_in(wanted) >= 0)]] = True
    return found


@dataclass(frozen=True, eq=False)
class FleetMixes:
    """The clients' label mixes, with one entry for each label that a client has, in the order of the clients.

    They are sparse since a fleet can have many clients and many labels, but not many of each pair.
    """

    names: Sequence[str]
    owners: Ints
    labels: Ints
    """Each entry's position in `names`."""
    shares: Floats
    weights: Floats
    """Each client's volume, and 0 for one whose mix is unknown or empty."""
    precision: Ints
    """That of each client's counts. If they are not exact, its mix is an estimate, and it may have other labels."""
    counted: Floats
    """The share of each client's samples that its counts cover: below 1 if some are known to be suppressed."""

    @property
    def estimated(self) -> int:
        """How many of the mixes are estimates."""
        return int(np.count_nonzero(self.precision[self.weights > 0]))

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


def mixes_of(trace: Trace) -> FleetMixes:
    """The training mixes that the clients start with."""
    table = trace.client_table
    column, volume = table.maps("label_counts"), table.numbers("volume")
    owners, counts = column.owners, expect(column.values, Numbers).values
    held = (counts > 0) & column.mask[owners]
    owners, counts = owners[held], counts[held].astype(np.float64)
    totals = sums(owners, counts, len(column))
    precision = _count_totals(table, "label_counts", "volume").precision
    trust_counts = (precision == EXACT) & _has_origin(table, "volume", *_DOUBTFUL)
    # Partial or noised counts give the mix, but not how much the client holds.
    weights = np.where(volume.mask & ~trust_counts & (totals > 0), volume.values, totals)
    suppressed = _has_origin(table, "label_counts", "suppressed") & (weights > totals)
    counted = np.divide(totals, weights, out=np.ones(len(column)), where=suppressed)
    shares = counts / totals[owners]
    return FleetMixes(column.keys.names, owners, column.keys.codes[held], shares, weights, precision, counted)


@dataclass(frozen=True)
class MixGrid:
    """A column for each label, or for each run of neighbouring labels when there are too many."""

    columns: list[list[str]]
    pooled: Floats
    shares: Floats
    """A row for each client that was asked for."""


def mix_grid(mixes: FleetMixes, clients: Ints, most_columns: int) -> MixGrid:
    """The mixes of `clients`, reduced to a grid that can be drawn."""
    labels = sorted(mixes.ranked.tolist(), key=lambda label: _natural_key(mixes.names[label]))
    step = max(-(-len(labels) // most_columns), 1)
    columns = [[mixes.names[label] for label in labels[i : i + step]] for i in range(0, len(labels), step)]
    column_of, row_of = np.full(len(mixes.names), -1), np.full(len(mixes.weights), -1)
    column_of[labels], row_of[clients] = np.arange(len(labels)) // step, np.arange(len(clients))
    rows, places = row_of[mixes.owners], column_of[mixes.labels]
    kept = (rows >= 0) & (places >= 0)
    shares = sums(rows[kept] * len(columns) + places[kept], mixes.shares[kept], len(clients) * len(columns))
    pooled = sums(column_of[labels], mixes.pooled[labels], len(columns))
    return MixGrid(columns, pooled, shares.reshape(len(clients), len(columns)))


def _natural_key(name: str) -> list[tuple[int, str]]:
    """A key that sorts `2` before `10`."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [(len(part.lstrip("0")), part.lstrip("0")) if i % 2 else (0, part) for i, part in enumerate(parts)]


def evenly_by_volume(volumes: Floats, count: int) -> Ints:
    """Everyone, in order, if that is no more than `count`; else that many, spaced from the largest to the smallest."""
    if len(volumes) <= count:
        return np.arange(len(volumes))
    return np.argsort(-volumes, kind="stable")[np.linspace(0, len(volumes) - 1, count).round().astype(int)]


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


def distribution_distance(a: Floats, b: Floats) -> float | None:
    """The earth mover's distance: how far values move, on average, to turn one distribution into the other."""
    a, b = np.sort(a[~np.isnan(a)]), np.sort(b[~np.isnan(b)])
    if not a.size or not b.size:
        return None
    points = np.unique(np.concatenate([a, b]))
    below_a, below_b = (np.searchsorted(side, points[:-1], "right") / side.size for side in (a, b))
    return float(np.abs(below_a - below_b) @ np.diff(points))


def sums(groups: Ints, values: Floats, length: int) -> Floats:
    """The sum of `values` in each of `length` groups."""
    return np.bincount(groups, values, length).astype(np.float64, copy=False)
