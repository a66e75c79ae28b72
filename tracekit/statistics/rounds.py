"""What happened in the rounds: who took part, how long it took, and how well the updates agreed."""

from dataclasses import dataclass
from typing import get_args

import numpy as np

from tracekit.format.columns import Ints, Numbers
from tracekit.format.trace import Curve, Trace
from tracekit.schema import Phase, Status
from tracekit.statistics.fleet import Spread, spread_of
from tracekit.statistics.labels import Floats, sums

PHASES: tuple[str, ...] = get_args(Phase)
STATUSES: tuple[str, ...] = get_args(Status)


@dataclass(frozen=True)
class Turnout:
    """Who was picked for one phase, and how that ended."""

    per_round: Spread
    """Clients picked, over the rounds that had the phase."""
    statuses: dict[str, int]
    seconds: Spread | None
    """The clients' compute time."""


@dataclass(frozen=True)
class Costs:
    """Totals over the run, each None if nothing of it is known."""

    seconds: float | None
    simulated_seconds: float | None
    bytes_down: int | None
    bytes_up: int | None


def round_numbers(trace: Trace) -> Ints:
    return trace.round_table.numbers("round").values.astype(np.int64)


def status_counts(trace: Trace, phase: str) -> Ints:
    """A row for each round and a column for each of `STATUSES`: how many clients ended `phase` that way."""
    rows, shape = trace.client_round_table, (len(trace.rounds), len(STATUSES))
    cells = trace.round_table.lists("clients").owners * len(STATUSES) + rows.text("status").positions_in(STATUSES)
    return np.bincount(cells[rows.text("phase").equals(phase)], minlength=shape[0] * shape[1]).reshape(shape)


def turnout(trace: Trace, phase: str) -> Turnout | None:
    """None if no client was ever picked for `phase`."""
    counts, rows = status_counts(trace, phase), trace.client_round_table
    picked = counts.sum(axis=1)
    per_round = spread_of(picked[picked > 0].astype(np.float64))
    if per_round is None:
        return None
    seconds = spread_of(rows.numbers("seconds").floats()[rows.text("phase").equals(phase)])
    return Turnout(per_round, dict(zip(STATUSES, counts.sum(axis=0).tolist(), strict=True)), seconds)


def elapsed(trace: Trace, *, simulated: bool = False) -> Floats:
    """Seconds from the start of the run to the end of each round, and NaN where that is unknown."""
    table = trace.round_table
    lengths = table.numbers("simulated_seconds" if simulated else "seconds").floats()
    if np.isnan(lengths).all():
        return lengths
    # Round 0 trains nobody, so a clock that leaves it out has lost nothing.
    summed = np.cumsum(np.where((round_numbers(trace) == 0) & np.isnan(lengths), 0, lengths))
    ends = table.numbers("start").floats() + lengths
    return summed if simulated else np.where(np.isnan(ends), summed, ends)


def costs(trace: Trace) -> Costs:
    def latest(times: Floats) -> float | None:
        return None if np.isnan(times).all() else float(np.nanmax(times))

    def total(column: Numbers) -> int | None:
        return int(column.values[column.mask].sum(dtype=np.float64)) if column.mask.any() else None

    down, up = (total(trace.client_round_table.numbers(name)) for name in ("bytes_down", "bytes_up"))
    return Costs(latest(elapsed(trace)), latest(elapsed(trace, simulated=True)), down, up)


def alignment(trace: Trace) -> Curve:
    """Each round's update alignment, ‖Σ w_k Δ_k‖² / Σ w_k² ‖Δ_k‖², over the K clients that returned an update.

    It is K when all push equally the same way, 1 when they are orthogonal, and 0 when they cancel out. It is not a
    variance ratio. Rounds in which a norm or a weight is unknown, or in which nothing moved, are left out.
    """
    rows, mean_norm, length = trace.client_round_table, trace.round_table.numbers("update_norm"), len(trace.rounds)
    returned = rows.text("phase").equals("train") & rows.text("status").equals("ok")
    rounds = trace.round_table.lists("clients").owners[returned]
    weight, norm = rows.numbers("weight"), rows.numbers("update_norm")
    lacking = np.bincount(rounds[~(weight.mask & norm.mask)[returned]], minlength=length) > 0
    weights = weight.floats()[returned]
    with np.errstate(all="ignore"):
        apart = sums(rounds, (weights * norm.floats()[returned]) ** 2, length)
        values = (mean_norm.floats() * sums(rounds, weights, length)) ** 2 / apart
    kept = mean_norm.mask & ~lacking & (apart != 0)
    return Curve(round_numbers(trace)[kept].astype(np.int64), values[kept])
