"""Two runs' rounds: who took part, how that ended, and the metrics."""

from dataclasses import dataclass

import numpy as np

from tracekit.comparison.curves import Pair, span
from tracekit.comparison.differences import Difference, contrast, metric_differences
from tracekit.comparison.matching import common_codes, match, others, unequal
from tracekit.format.columns import Ints
from tracekit.format.trace import Trace
from tracekit.schema import RoundMetrics
from tracekit.statistics.rounds import PHASES, Turnout, round_numbers, turnout

_OUTCOMES = {"status": "status", "weight": "aggregation weight", "steps": "steps"}


@dataclass(frozen=True)
class ParticipationDiff:
    """One phase."""

    a: Turnout | None
    b: Turnout | None
    overlap: float | None
    """In the rounds that both traces have: the picks that both made, as a share of those that either made."""


def compare_rounds(a: Trace, b: Trace) -> tuple[dict[str, ParticipationDiff], list[Difference]]:
    numbers = Pair(round_numbers(a), round_numbers(b))
    in_a, in_b = match(numbers.a, numbers.b)
    differences = [
        Difference(f"rounds only in {side}", len(alone), "round", span(alone))
        for side, own, matched in (("A", numbers.a, in_a), ("B", numbers.b, in_b))
        if len(alone := own[others(len(own), matched)])
    ]
    for group in RoundMetrics.model_fields:
        x, y = (trace.round_table.table("metrics").maps(group) for trace in (a, b))
        differences += metric_differences(f"{group}.", "round", x, in_a, y, in_b, lambda i: f"round {numbers.a[i]}")

    table_a, table_b = a.client_round_table, b.client_round_table
    ids_a, ids_b, ids = common_codes(table_a.text("id"), table_b.text("id"))
    (rows_a, keys_a), (rows_b, keys_b) = _picks(a, in_a, ids_a, len(ids)), _picks(b, in_b, ids_b, len(ids))
    both_a, both_b = match(keys_a, keys_b)
    for side, trace, rows, both in (("A", a, rows_a, both_a), ("B", b, rows_b, both_b)):
        if len(alone := rows[others(len(rows), both)]):
            differences.append(
                Difference(f"picked only in {side}", len(alone), "client-round", _place(trace, alone[0]))
            )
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
    metrics = metric_differences("client metric ", "client-round", x, rows_a, y, rows_b, lambda row: _place(a, row))
    return [*differences, *metrics]


def _place(trace: Trace, row: int) -> str:
    number = round_numbers(trace)[np.searchsorted(trace.round_table.lists("clients").offsets, row, "right") - 1]
    client, phase = (trace.client_round_table.text(name).read(row, row + 1)[0] for name in ("id", "phase"))
    return f"client {client}, round {number}" + (" (evaluate)" if phase == "evaluate" else "")
