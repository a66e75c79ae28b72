"""Two fleets: client by client where the ids match, and always as distributions."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from tracekit.comparison.curves import Pair
from tracekit.comparison.differences import Difference, contrast
from tracekit.comparison.matching import common_codes, match, others, unequal, unequal_entries
from tracekit.format.columns import Column, Ints, Maps, Table, Text, expect
from tracekit.format.trace import Trace
from tracekit.schema import Profile
from tracekit.statistics.fleet import Spread, client_values, distribution_distance, spread_of
from tracekit.statistics.labels import Mixes, mixes_of, sums
from tracekit.wording import listed

_FIELDS = [name for name in Profile.model_fields if name != "origins"]
_BEGINNING = -1


@dataclass(frozen=True)
class ValueDiff:
    """One quantity's distribution over each fleet."""

    a: Spread | None
    b: Spread | None
    distance: float | None
    """The earth mover's distance between the two, in the quantity's own unit."""


@dataclass(frozen=True)
class FleetDiff:
    """The values that the clients start with. Distances between mixes are total variation, from 0 to 1."""

    count: Pair[int]
    matched: int
    """Clients whose id is in both traces."""
    values: dict[str, ValueDiff]
    label_skew: Pair[float | None]
    estimated_mixes: Pair[int]
    """Clients whose counts are not exact, which makes the skew and the distances between mixes estimates."""
    pooled_distance: float | None
    """Between the two fleets' pooled mixes."""
    mix_distance: Spread | None
    """Between each matched client's two mixes."""


def compare_fleets(a: Trace, b: Trace) -> tuple[FleetDiff, list[Difference]]:
    in_a, in_b = match(*common_codes(a.client_table.text("id"), b.client_table.text("id"))[:2])
    differences = [
        Difference(f"clients only in {side}", len(alone), "client", listed([trace.ids[i] for i in alone[:6]], 5))
        for side, trace, matched in (("A", a, in_a), ("B", b, in_b))
        if len(alone := others(len(trace.clients), matched))
    ]
    differences += _profile_differences(a, in_a, b, in_b)
    mixes_a, mixes_b = mixes_of(a), mixes_of(b)
    values_a, values_b = client_values(a, mixes_a), client_values(b, mixes_b)
    values = {
        name: ValueDiff(spread_of(x), spread_of(y), distribution_distance(x, y))
        for (name, x), y in zip(values_a.items(), values_b.values(), strict=True)
    }
    fleet = FleetDiff(
        Pair(len(a.clients), len(b.clients)),
        len(in_a),
        {name: value for name, value in values.items() if value.a or value.b},
        Pair(mixes_a.skew, mixes_b.skew),
        Pair(mixes_a.estimated, mixes_b.estimated),
        *_mix_distances(mixes_a, in_a, mixes_b, in_b),
    )
    return fleet, differences


def _mix_distances(a: Mixes, in_a: Ints, b: Mixes, in_b: Ints) -> tuple[float | None, Spread | None]:
    if a.skew is None or b.skew is None:
        return None, None
    labels_a, labels_b, names = common_codes(*(Text(np.arange(len(side.names)), side.names) for side in (a, b)))
    pooled = np.abs(sums(labels_a, a.pooled, len(names)) - sums(labels_b, b.pooled, len(names))).sum() / 2
    # B's clients take the numbers of their partners in A, and those without one take numbers that A does not use.
    partners = np.arange(len(b.weights)) + len(a.weights)
    partners[in_b] = in_a
    shared_a, shared_b = match(
        a.owners * len(names) + labels_a[a.labels], partners[b.owners] * len(names) + labels_b[b.labels]
    )
    overlap = sums(a.owners[shared_a], np.minimum(a.shares[shared_a], b.shares[shared_b]), len(a.weights))
    both = in_a[(a.weights[in_a] > 0) & (b.weights[in_b] > 0)]
    return round(float(pooled), 12), spread_of(np.abs(1 - overlap[both]).round(12))


def _profile_differences(a: Trace, in_a: Ints, b: Trace, in_b: Ints) -> Iterator[Difference]:
    """Compare the profiles in force at the beginning, and in every round in which either trace has a change."""
    pairs, rounds, changes_a, changes_b = _moments(a.client_table, in_a, b.client_table, in_b)
    groups = []
    for changed_a, changed_b in product((False, True), repeat=2):
        at = np.flatnonzero(((changes_a >= 0) == changed_a) & ((changes_b >= 0) == changed_b))
        side_a = (a.client_table.table("changes"), changes_a[at]) if changed_a else (a.client_table, in_a[pairs[at]])
        side_b = (b.client_table.table("changes"), changes_b[at]) if changed_b else (b.client_table, in_b[pairs[at]])
        groups.append((at, *side_a, *side_b))
    for name in _FIELDS:
        differing, example, counts = np.zeros(len(in_a), bool), "", name.endswith("label_counts")
        for at, table_a, rows_a, table_b, rows_b in groups:
            x, y = table_a.columns[name], table_b.columns[name]
            found = np.flatnonzero(unequal(x, rows_a, y, rows_b, counts=counts))
            differing[pairs[at[found]]] = True
            if len(found) and not example:
                first, moment = found[:1], at[found[0]]
                since = "" if rounds[moment] == _BEGINNING else f" from round {rounds[moment]}"
                values = _contrast(x, rows_a[first], y, rows_b[first], counts)
                example = f"client {a.ids[in_a[pairs[moment]]]}{since}: {values}"
        if example:
            yield Difference(name, int(differing.sum()), "client", example)


def _contrast(a: Column, row_a: Ints, b: Column, row_b: Ints, counts: bool) -> str:
    if not isinstance(a, Maps) or not (a.mask[row_a] & b.mask[row_b]).all():
        return contrast(a, row_a[0], b, row_b[0])
    _, keys, names = unequal_entries(a, row_a, expect(b, Maps), row_b, counts=counts)
    return f"{names[keys[0]]!r} is {contrast(a, row_a[0], b, row_b[0], names[keys[0]])}"


def _moments(a: Table, in_a: Ints, b: Table, in_b: Ints) -> tuple[Ints, Ints, Ints, Ints]:
    """For each moment to compare: the pair of clients, the round, and each trace's change in force then, or -1."""
    events = [(np.arange(len(in_a)), np.full(len(in_a), _BEGINNING), np.full(len(in_a), -1))]
    for table, matched in ((a, in_a), (b, in_b)):
        pair_of = np.full(len(table), -1)
        pair_of[matched] = np.arange(len(matched))
        owners = pair_of[table.lists("changes").owners]
        rows = np.flatnonzero(owners >= 0)
        events.append((owners[rows], table.table("changes").numbers("round").values[rows].astype(np.int64), rows))
    pairs, rounds, rows = (np.concatenate(part) for part in zip(*events, strict=True))
    order = np.lexsort((rounds, pairs))
    sources = np.repeat(np.arange(3), [len(event[0]) for event in events])[order]
    pairs, rounds, rows = pairs[order], rounds[order], rows[order]
    # Each event holds until the next one from its own trace, or the next pair's beginning.
    latest_a, latest_b = (
        rows[np.maximum.accumulate(np.where(sources != other, np.arange(len(rows)), 0))] for other in (2, 1)
    )
    # When both traces change in one round, only the state after both is a real one.
    real = (np.diff(pairs, append=-1) != 0) | (np.diff(rounds, append=_BEGINNING) != 0)
    return pairs[real], rounds[real], latest_a[real], latest_b[real]
