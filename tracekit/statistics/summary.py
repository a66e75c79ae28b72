"""A trace at a glance."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tracekit.errors import public
from tracekit.files import PathLike
from tracekit.format import as_trace
from tracekit.format.columns import Text, expect
from tracekit.format.trace import Curve, Trace
from tracekit.statistics.doubts import AT_LEAST, EXACT, WORDS
from tracekit.statistics.fleet import Spread, client_figures, client_values, spread_of
from tracekit.statistics.labels import mixes_of
from tracekit.statistics.metrics import Unit, best, higher_is_better, unit_of
from tracekit.statistics.rounds import PHASES, Costs, Turnout, alignment, costs, round_numbers, turnout
from tracekit.statistics.targets import Arrival, time_to_target


@dataclass(frozen=True)
class CurveSummary:
    """One metric, in its own unit."""

    best: float | None
    best_round: int | None
    last: float
    last_round: int
    rounds: int
    not_finite: int
    higher_is_better: bool | None
    """None where the name does not tell. There is then no best value."""
    unit: Unit | None


@dataclass(frozen=True)
class Summary:
    """What `tracekit show` prints. Client values are those that the clients start with."""

    format_version: str
    run: dict[str, Any]
    clients: int
    changing_clients: int
    """Clients with other values in later rounds."""
    samples: int | None
    """The sum of the known volumes."""
    inexact: dict[str, str]
    """Says "at least" or "about" under `samples`, and under `labels` for their number, where that is not exact."""
    values: dict[str, Spread]
    """Counts that are partial, suppressed or noised are left out as unknown."""
    optimizers: dict[str, int]
    origins: dict[str, dict[str, int]]
    """For each field, how many clients' values were obtained in each way."""
    labels: dict[str, float]
    """The pooled mix, the commonest label first."""
    label_skew: float | None
    estimated_mixes: int
    """Clients whose counts are not exact, which makes `labels` and `label_skew` estimates."""
    rounds: int
    """Training rounds, so not round 0."""
    participation: dict[str, Turnout]
    never_picked: int | None
    costs: Costs
    metrics: dict[str, CurveSummary]
    alignment: dict[str, list[float]]
    """The update alignment, as `rounds` and `values`."""
    targets: list[Arrival]

    def to_dict(self) -> dict[str, Any]:
        """Everything as plain Python values, as `tracekit show --json` prints it."""
        return asdict(self)


@public
def summarize(
    trace: Trace | PathLike, targets: Mapping[str, float | str] | Iterable[tuple[str, float | str]] = ()
) -> Summary:
    """Summarize a trace, or the trace in a file, with the time to each of `targets`, such as `{"accuracy": 0.8}`.

    >>> summarize(Trace([{"id": "a", "label_counts": {"cat": 3, "dog": 1}}])).labels
    {'cat': 0.75, 'dog': 0.25}
    """
    trace = as_trace(trace)
    table, mixes = trace.client_table, mixes_of(trace)
    values = client_values(trace, mixes)
    spreads = {name: spread for name, column in values.items() if (spread := spread_of(column))}
    volumes = client_figures(trace, mixes)["volume"]
    doubts = {
        "samples": np.where(np.isnan(volumes.values), AT_LEAST, volumes.doubts).max(initial=EXACT),
        "labels": mixes.doubts.max(initial=EXACT),
    }
    picked = np.count_nonzero(np.bincount(trace.client_round_table.text("id").codes.astype(np.int64)))
    wanted: Any = targets.items() if isinstance(targets, Mapping) else targets
    return Summary(
        format_version=trace.format_version,
        run=trace.run.model_dump(),
        clients=len(table),
        changing_clients=int(np.count_nonzero(np.diff(table.lists("changes").offsets))),
        samples=None if np.isnan(volumes.values).all() else int(np.nansum(volumes.values)),
        inexact={name: WORDS[doubt] for name, doubt in doubts.items() if doubt},
        values=spreads,
        optimizers=_tally(table.text("optimizer"), table.text("optimizer").mask),
        origins=_origins(trace),
        labels={mixes.names[label]: float(mixes.pooled[label]) for label in mixes.ranked},
        label_skew=mixes.skew,
        estimated_mixes=mixes.estimated,
        rounds=int(np.count_nonzero(round_numbers(trace))),
        participation={phase: found for phase in PHASES if (found := turnout(trace, phase))},
        never_picked=len(table) - int(picked) if picked else None,
        costs=costs(trace),
        metrics={name: summarize_curve(name, curve) for name, curve in trace.curves.items()},
        alignment={name: part.tolist() for name, part in alignment(trace)._asdict().items()},
        targets=[time_to_target(trace, metric, target) for metric, target in wanted],
    )


def summarize_curve(name: str, curve: Curve) -> CurveSummary:
    best_round, best_value = best(name, curve) or (None, None)
    return CurveSummary(
        best=best_value,
        best_round=best_round,
        last=float(curve.values[-1]),
        last_round=int(curve.rounds[-1]),
        rounds=len(curve.rounds),
        not_finite=int((~np.isfinite(curve.values)).sum()),
        higher_is_better=higher_is_better(name),
        unit=unit_of(name, curve.values),
    )


def _tally(column: Text, rows: Any) -> dict[str, int]:
    counts = np.bincount(column.codes[rows].astype(np.int64))
    return {column.names[code]: int(counts[code]) for code in np.argsort(-counts, kind="stable") if counts[code]}


def _origins(trace: Trace) -> dict[str, dict[str, int]]:
    origins = trace.client_table.maps("origins")
    fields, ways = origins.keys, expect(origins.values, Text)
    return {fields.names[code]: _tally(ways, fields.codes == code) for code in np.unique(fields.codes)}
