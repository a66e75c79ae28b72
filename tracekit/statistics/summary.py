"""A trace at a glance: its summary, and the sentences that the terminal and the report both make of that."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from rich.filesize import decimal

from tracekit.errors import public
from tracekit.files import PathLike
from tracekit.format import as_trace
from tracekit.format.columns import Mask, Text, expect
from tracekit.format.trace import Curve, Trace
from tracekit.statistics.fleet import ABOUT, AT_LEAST, EXACT, Spread, fleet_values, spread_of
from tracekit.statistics.metrics import best, higher_is_better, unit_of
from tracekit.statistics.rounds import (
    PHASES,
    Arrival,
    Costs,
    Turnout,
    alignment,
    costs,
    round_numbers,
    time_to_target,
    turnout,
)
from tracekit.units import Unit
from tracekit.wording import counted, duration, listed, shortened

_INEXACT = {AT_LEAST: "at least", ABOUT: "about"}
_ORIGINS = {
    "partial": "partial (training stopped before a whole pass)",
    "unverified": "unverified (taken from the aggregation weight)",
    "noised": "noised for privacy",
    "suppressed": "suppressed where small",
}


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
    table, fleet = trace.client_table, fleet_values(trace)
    mixes, volumes = fleet.mixes, fleet.quantities["volume"]
    precision = {
        "samples": np.where(np.isnan(volumes.values), AT_LEAST, volumes.precision).max(initial=EXACT),
        "labels": mixes.precision.max(initial=EXACT),
    }
    picked = np.count_nonzero(np.bincount(trace.client_round_table.text("id").codes.astype(np.int64)))
    wanted: Any = targets.items() if isinstance(targets, Mapping) else targets
    return Summary(
        format_version=trace.format_version,
        run=trace.run.model_dump(),
        clients=len(table),
        changing_clients=int(np.count_nonzero(np.diff(table.lists("changes").offsets))),
        samples=None if np.isnan(volumes.values).all() else int(np.nansum(volumes.values)),
        inexact={name: _INEXACT[found] for name, found in precision.items() if found != EXACT},
        values={name: spread for name, values in fleet.exact().items() if (spread := spread_of(values))},
        optimizers=_tally(table.text("optimizer"), table.text("optimizer").mask),
        origins=_origins(trace),
        labels={mixes.names[label]: float(mixes.pooled[label]) for label in mixes.ranked},
        label_skew=mixes.skew,
        estimated_mixes=mixes.estimated,
        rounds=int(np.count_nonzero(round_numbers(trace))),
        participation={phase: found for phase in PHASES if (found := turnout(trace, phase))},
        never_picked=len(table) - int(picked) if picked else None,
        costs=costs(trace),
        metrics={name: _summarize_curve(name, curve) for name, curve in trace.curves.items()},
        alignment={name: part.tolist() for name, part in alignment(trace)._asdict().items()},
        targets=[time_to_target(trace, metric, target) for metric, target in wanted],
    )


def _summarize_curve(name: str, curve: Curve) -> CurveSummary:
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


def _tally(column: Text, rows: Mask) -> dict[str, int]:
    counts = np.bincount(column.codes[rows].astype(np.int64))
    return {column.names[code]: int(counts[code]) for code in np.argsort(-counts, kind="stable") if counts[code]}


def _origins(trace: Trace) -> dict[str, dict[str, int]]:
    origins = trace.client_table.maps("origins")
    fields, ways = origins.keys, expect(origins.values, Text)
    return {fields.names[code]: _tally(ways, fields.codes == code) for code in np.unique(fields.codes)}


def describe_size(summary: Summary) -> str:
    sizes = {"sample": summary.samples, "label": len(summary.labels), "round": summary.rounds}
    parts = [f"{summary.inexact.get(f'{noun}s', '')} {counted(n, noun)}".strip() for noun, n in sizes.items() if n]
    return ", ".join([counted(summary.clients, "client"), *parts])


def describe_run(summary: Summary) -> dict[str, str]:
    """What is known of the run, by title."""
    run = summary.run
    config = [f"{key}={'(withheld)' if value is None else value}" for key, value in run["config"].items()]
    seeds = [f"{run[key]}{use}" for key, use in (("seed", ""), ("model_seed", " (model)")) if run[key] is not None]
    fields = {
        "source": run["source"] + (f" of trace {run['parent'][:12]}" if run["parent"] else ""),
        "started": run["started"],
        "workload": run["workload"],
        "data set": run["dataset"],
        "strategy": run["strategy"],
        "seeds": ", ".join(seeds),
        "factors": None if run["factors"] is None else listed(run["factors"], 12) or "none",
        "unverified": listed(run["unverified_factors"], 12),
        "config": listed(config, 8),
        "software": listed([f"{name} {version}" for name, version in run["software"].items()], 6),
    }
    return {title: shortened(text, 400) for title, text in fields.items() if text}


def describe_origins(summary: Summary) -> list[str]:
    """How the clients' values were obtained, a sentence for each way."""
    ways: dict[str, list[str]] = {}
    for field, origins in summary.origins.items():
        for origin, count in origins.items():
            some = f" ({counted(count, 'client')})" if count < summary.clients else ""
            ways.setdefault(origin, []).append(field.replace("_", " ") + some)
    sentences = [
        f"{_ORIGINS.get(origin, origin).capitalize()}: {listed(fields, 12)}." for origin, fields in ways.items()
    ]
    if summary.estimated_mixes:
        sentences.append(describe_estimates(summary.estimated_mixes))
    if summary.changing_clients:
        sentences.append(
            f"Values change in later rounds for {counted(summary.changing_clients, 'client')}; these are the first."
        )
    return sentences


def describe_estimates(clients: int, where: str = "") -> str:
    """A warning that the label counts of so many clients are not exact."""
    whose = f"the counts of {counted(clients, 'client')}{where}"
    return f"Label mixes and skew are estimates: {whose} are partial, suppressed or noised."


def describe_rounds(summary: Summary) -> list[str]:
    """What the rounds cost, and whom they left out."""
    costs, sentences = summary.costs, []
    if summary.never_picked:
        sentences.append(f"Never picked: {counted(summary.never_picked, 'client')}.")
    if costs.seconds is not None:
        sentences.append(f"Time: {duration(costs.seconds)}.")
    if costs.simulated_seconds is not None:
        sentences.append(f"Simulated time: {duration(costs.simulated_seconds)}.")
    traffic = ((costs.bytes_down, "to clients"), (costs.bytes_up, "from clients"))
    if known := [f"{decimal(size)} {way}" for size, way in traffic if size is not None]:
        sentences.append(f"Traffic: {', '.join(known)}.")
    return sentences
