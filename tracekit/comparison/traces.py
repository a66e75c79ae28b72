"""The comparison of two whole traces: their fleets, client by client where the ids match, and their rounds."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from itertools import product
from typing import Any

import numpy as np

from tracekit.comparison.curves import CurveDiff, Gate, Sides, comparable, compare_curves, judge, span
from tracekit.comparison.matching import common_codes, contrast, match, others, unequal, unequal_entries
from tracekit.errors import TracekitError, public
from tracekit.files import PathLike
from tracekit.format import as_trace
from tracekit.format.columns import Column, Ints, Maps, Table, Text, expect
from tracekit.format.trace import Trace
from tracekit.schema import Profile, RoundMetrics
from tracekit.statistics.fleet import FleetMixes, Spread, distribution_distance, fleet_values, spread_of, sums
from tracekit.statistics.metrics import find_metric
from tracekit.statistics.rounds import PHASES, Costs, Turnout, alignment, costs, round_numbers, turnout
from tracekit.wording import listed

_FIELDS = [name for name in Profile.model_fields if name != "origins"]
_BEGINNING = -1
_OUTCOMES = {"status": "status", "weight": "aggregation weight", "steps": "steps"}
_NAMED_METRICS = 20


@dataclass(frozen=True)
class Difference:
    """One kind of difference: in what, in how many clients, rounds or client-rounds, and the first such place."""

    what: str
    count: int
    unit: str
    example: str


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

    count: Sides[int]
    matched: int
    """Clients whose id is in both traces."""
    values: dict[str, ValueDiff]
    label_skew: Sides[float | None]
    estimated_mixes: Sides[int]
    """Clients whose counts are not exact, which makes the skew and the distances between mixes estimates."""
    pooled_distance: float | None
    """Between the two fleets' pooled mixes."""
    mix_distance: Spread | None
    """Between each matched client's two mixes."""


@dataclass(frozen=True)
class ParticipationDiff:
    """Each trace's turnout in one phase."""

    a: Turnout | None
    b: Turnout | None
    overlap: float | None
    """In the rounds that both traces have: the picks that both made, as a share of those that either made."""


@dataclass(frozen=True)
class Diff:
    """What differs between traces A and B. Only `differences` decides whether they are the same."""

    differences: list[Difference]
    clients: FleetDiff
    participation: dict[str, ParticipationDiff]
    metrics: dict[str, CurveDiff]
    """The curves that both traces have."""
    unpaired_metrics: Sides[list[str]]
    """The curves that only one has."""
    caveat: str | None
    """Why `metrics` are no fidelity figure, if they are none."""
    incomplete: str | None
    """Which run is unfinished, or which of A's last rounds B never reached. No limit passes then."""
    alignment: Sides[dict[str, list[float]]]
    """Each trace's update alignment, as `rounds` and `values`."""
    costs: Sides[Costs]
    provenance: dict[str, Sides[Any]]
    """The fields of the run that differ."""

    @property
    def same(self) -> bool:
        return not self.differences

    @public
    def gate(self, metric: str, max_mse: float | str) -> Gate:
        """Whether the curves of `metric` are within `max_mse`. That is in A's own unit, or in squared points as "2pt".

        Missing rounds fail. Raises TracekitError if there is nothing to judge, or the limit cannot fail.
        """
        name = find_metric(metric, [*self.metrics, *self.unpaired_metrics.a, *self.unpaired_metrics.b])
        if name not in self.metrics:
            lacking = "B" if name in self.unpaired_metrics.a else "A"
            raise TracekitError(f"The MSE of {name} cannot be judged: trace {lacking} has no such curve.")
        return judge(name, self.metrics[name], max_mse, self.incomplete)

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain Python values, as `tracekit diff --json` prints it."""
        return {"same": self.same, **asdict(self)}


@public
def diff(a: Trace | PathLike, b: Trace | PathLike) -> Diff:
    """Compare two traces, or the traces in two files.

    Client values, participation, statuses and metrics count. Clocks, bytes, update norms and provenance do not, nor
    does the order of clients, labels or a round's rows.

    >>> diff(Trace([{"id": "a", "epochs": 1}]), Trace([{"id": "a", "epochs": 2}])).differences
    [Difference(what='epochs', count=1, unit='client', example='client a: 1 in A, 2 in B')]
    """
    a, b = as_trace(a), as_trace(b)
    fleet, in_clients = _compare_fleets(a, b)
    participation, in_rounds = _compare_rounds(a, b)
    aligned = (alignment(trace) for trace in (a, b))
    run_a, run_b = _provenance(a), _provenance(b)
    return Diff(
        differences=in_clients + in_rounds,
        clients=fleet,
        participation=participation,
        metrics={name: compare_curves(name, x, b.curves[name]) for name, x in a.curves.items() if name in b.curves},
        unpaired_metrics=Sides(*([name for name in x.curves if name not in y.curves] for x, y in ((a, b), (b, a)))),
        caveat=comparable(a, b),
        incomplete=_incomplete(a, b),
        alignment=Sides(*({"rounds": x.rounds.tolist(), "values": x.values.tolist()} for x in aligned)),
        costs=Sides(costs(a), costs(b)),
        provenance={
            key: Sides(run_a.get(key), run_b.get(key)) for key in run_a | run_b if run_a.get(key) != run_b.get(key)
        },
    )


def _incomplete(a: Trace, b: Trace) -> str | None:
    faults = [f"{side} is unfinished" for side, trace in (("A", a), ("B", b)) if trace.run.finished is False]
    last_a, last_b = (int(round_numbers(trace).max(initial=0)) for trace in (a, b))
    if last_b < last_a:
        faults.append(f"B ends at round {last_b:,} of {last_a:,}")
    return "; ".join(faults) or None


def _provenance(trace: Trace) -> dict[str, Any]:
    fields: dict[str, Any] = {"format_version": trace.format_version}
    for name, value in trace.run:
        fields |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
    return fields


def _compare_fleets(a: Trace, b: Trace) -> tuple[FleetDiff, list[Difference]]:
    in_a, in_b = match(*common_codes(a.client_table.text("id"), b.client_table.text("id"))[:2])
    differences = [
        Difference(f"clients only in {side}", len(alone), "client", listed([trace.ids[i] for i in alone[:6]], 5))
        for side, trace, matched in (("A", a, in_a), ("B", b, in_b))
        if len(alone := others(len(trace.clients), matched))
    ]
    differences += _profile_differences(a, in_a, b, in_b)
    fleet_a, fleet_b = fleet_values(a), fleet_values(b)
    values = {
        name: ValueDiff(spread_of(x), spread_of(y), distribution_distance(x, y))
        for (name, x), y in zip(fleet_a.exact().items(), fleet_b.exact().values(), strict=True)
    }
    fleet = FleetDiff(
        Sides(len(a.clients), len(b.clients)),
        len(in_a),
        {name: value for name, value in values.items() if value.a or value.b},
        Sides(fleet_a.mixes.skew, fleet_b.mixes.skew),
        Sides(fleet_a.mixes.estimated, fleet_b.mixes.estimated),
        *_mix_distances(fleet_a.mixes, in_a, fleet_b.mixes, in_b),
    )
    return fleet, differences


def _mix_distances(a: FleetMixes, in_a: Ints, b: FleetMixes, in_b: Ints) -> tuple[float | None, Spread | None]:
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
        differing, example = np.zeros(len(in_a), bool), ""
        counts = name.endswith("label_counts")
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


def _compare_rounds(a: Trace, b: Trace) -> tuple[dict[str, ParticipationDiff], list[Difference]]:
    numbers_a, numbers_b = round_numbers(a), round_numbers(b)
    in_a, in_b = match(numbers_a, numbers_b)
    differences = [
        Difference(f"rounds only in {side}", len(alone), "round", span(alone))
        for side, own, matched in (("A", numbers_a, in_a), ("B", numbers_b, in_b))
        if len(alone := own[others(len(own), matched)])
    ]
    for group in RoundMetrics.model_fields:
        x, y = (trace.round_table.table("metrics").maps(group) for trace in (a, b))
        differences += _metric_differences(f"{group}.", "round", x, in_a, y, in_b, lambda i: f"round {numbers_a[i]}")

    ids_a, ids_b, ids = common_codes(a.client_round_table.text("id"), b.client_round_table.text("id"))
    rows_a, keys_a = _picks(a, in_a, ids_a, len(ids))
    rows_b, keys_b = _picks(b, in_b, ids_b, len(ids))
    both_a, both_b = match(keys_a, keys_b)
    for side, trace, rows, both in (("A", a, rows_a, both_a), ("B", b, rows_b, both_b)):
        if len(alone := rows[others(len(rows), both)]):
            example = _place(trace, alone[0])
            differences.append(Difference(f"picked only in {side}", len(alone), "client-round", example))
    differences += _outcome_differences(a, rows_a[both_a], b, rows_b[both_b])

    shared, picked_a, picked_b = (
        np.bincount(keys % len(PHASES), minlength=len(PHASES)) for keys in (keys_a[both_a], keys_a, keys_b)
    )
    phases = {
        phase: ParticipationDiff(turnout(a, phase), turnout(b, phase), common / either if either else None)
        for phase, common, either in zip(PHASES, shared.tolist(), (picked_a + picked_b - shared).tolist(), strict=True)
    }
    return {phase: found for phase, found in phases.items() if found.a or found.b}, differences


def _picks(trace: Trace, rounds: Ints, ids: Ints, width: int) -> tuple[Ints, Ints]:
    """The client-rounds in `rounds`, and for each a number that stands for its round, client and phase."""
    shared = np.full(len(trace.rounds), -1)
    shared[rounds] = np.arange(len(rounds))
    owners = shared[trace.round_table.lists("clients").owners]
    keys = (owners * width + ids) * len(PHASES) + trace.client_round_table.text("phase").positions_in(PHASES)
    rows = np.flatnonzero(owners >= 0)
    return rows, keys[rows]


def _outcome_differences(a: Trace, rows_a: Ints, b: Trace, rows_b: Ints) -> list[Difference]:
    differences = []
    for name, what in _OUTCOMES.items():
        x, y = a.client_round_table.columns[name], b.client_round_table.columns[name]
        if len(found := np.flatnonzero(unequal(x, rows_a, y, rows_b))):
            row_a, row_b = rows_a[found[0]], rows_b[found[0]]
            example = f"{_place(a, row_a)}: {contrast(x, row_a, y, row_b)}"
            differences.append(Difference(what, len(found), "client-round", example))
    x, y = a.client_round_table.maps("metrics"), b.client_round_table.maps("metrics")
    metrics = _metric_differences("client metric ", "client-round", x, rows_a, y, rows_b, lambda row: _place(a, row))
    return [*differences, *metrics]


def _metric_differences(
    prefix: str, unit: str, a: Maps, rows_a: Ints, b: Maps, rows_b: Ints, place: Callable[[int], str]
) -> Iterator[Difference]:
    """A difference for each metric that has one in paired rows. `place` names a row of `a`."""
    pairs, keys, names = unequal_entries(a, rows_a, b, rows_b)
    distinct = np.flatnonzero(np.bincount(keys))
    for position, key in enumerate(distinct[: _NAMED_METRICS + 1]):
        found = pairs[keys == key]
        first = found.min()
        what, count = f"{prefix}{names[key]}", len(found)
        example = f"{place(rows_a[first])}: {contrast(a, rows_a[first], b, rows_b[first], names[key])}"
        if position == _NAMED_METRICS:
            count, example = len(np.unique(pairs[keys >= key])), f"{what}, {example}"
            what = f"{len(distinct) - _NAMED_METRICS:,} more"
        yield Difference(what, count, unit, example)


def _place(trace: Trace, row: int) -> str:
    number = round_numbers(trace)[np.searchsorted(trace.round_table.lists("clients").offsets, row, "right") - 1]
    client, phase = (trace.client_round_table.text(name).read(row, row + 1)[0] for name in ("id", "phase"))
    return f"client {client}, round {number}" + (" (evaluate)" if phase == "evaluate" else "")
