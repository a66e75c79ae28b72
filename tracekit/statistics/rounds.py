"""What happened in the rounds: who took part, what it cost, how well the updates agreed, and when a target was met."""

import math
from dataclasses import dataclass
from typing import get_args

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format.columns import Ints, Numbers
from tracekit.format.trace import Curve, Trace
from tracekit.schema import Phase, Status
from tracekit.statistics.fleet import Floats, Spread, spread_of, sums
from tracekit.statistics.metrics import find_metric, higher_is_better, unit_of
from tracekit.units import Unit, converted, points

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


@dataclass(frozen=True)
class Arrival:
    """The first round that met a target, and the time at its end. `round` is None if none did."""

    metric: str
    target: float
    """In the metric's own unit."""
    rising: bool
    """Whether the target is met by values at least as high, and not by values at least as low."""
    round: int | None
    seconds: float | None
    simulated_seconds: float | None


def round_numbers(trace: Trace) -> Ints:
    return trace.round_table.numbers("round").values.astype(np.int64)


def row_rounds(trace: Trace) -> Ints:
    """The number of the round that each client-round is in."""
    return round_numbers(trace)[trace.round_table.lists("clients").owners]


def status_counts(trace: Trace, phase: str) -> Ints:
    """A row for each round and a column for each of `STATUSES`: how many clients ended `phase` that way."""
    rows, shape = trace.client_round_table, (len(trace.rounds), len(STATUSES))
    cells = trace.round_table.lists("clients").owners * len(STATUSES) + rows.text("status").positions_in(STATUSES)
    return np.bincount(cells[rows.text("phase").equals(phase)], minlength=shape[0] * shape[1]).reshape(shape)


def turnout(trace: Trace, phase: str) -> Turnout | None:
    """The turnout of `phase`, or None if no client was ever picked for it."""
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


def time_to_target(trace: Trace, metric: str, target: float | str) -> Arrival:
    """When `metric` first was at least `target`, or at most for a loss. An accuracy's target may be written `80%`.

    A metric whose direction is unknown reaches the target from the side on which it starts.
    """
    name = find_metric(metric, trace.curves)
    rounds, values = trace.curves[name]
    level = _in_own_unit(name, unit_of(name, values), str(target).strip())
    finite, rising = np.isfinite(values), higher_is_better(name)
    if rising is None:
        rising = bool((values[finite][:1] < level).all())
    met = rounds[finite & (values >= level if rising else values <= level)]
    if not len(met):
        return Arrival(name, level, rising, None, None, None)
    position = np.searchsorted(round_numbers(trace), met[0])
    times = (float(elapsed(trace, simulated=simulated)[position]) for simulated in (False, True))
    return Arrival(name, level, rising, int(met[0]), *(None if math.isnan(time) else time for time in times))


def _in_own_unit(name: str, unit: Unit | None, target: str) -> float:
    try:
        level = float(target.removesuffix("%"))
    except ValueError:
        level = math.nan
    if not math.isfinite(level):
        raise TracekitError(f"The target for {name} must be a number, such as 0.8 or 80%, not {target!r}.")
    if target.endswith("%") and unit is None:
        raise TracekitError(f"{name} is not an accuracy between 0 and 100%. Give its target as a plain number.")
    if unit == "percent" and 0 < level <= 1 and not target.endswith("%"):
        choices = f"{points(level, 'fraction'):g}% or {level:g}%"
        raise TracekitError(f"{name} is kept in percent, so {target} is unclear. Write {choices}.")
    if unit == "fraction" and (target.endswith("%") or level > 1):
        # Rounded, since 57.7 / 100 is a hair above 0.577, and a round that scored exactly that has met the target.
        return round(converted(level, "percent", unit), 14)
    return level
