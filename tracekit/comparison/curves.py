"""Two runs' curves of one metric: how far apart they are, and whether that is within a limit."""

import math
import re
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tracekit.comparison.matching import match
from tracekit.errors import TracekitError
from tracekit.format.columns import Ints
from tracekit.format.trace import Curve, Trace
from tracekit.statistics.fleet import Floats
from tracekit.statistics.metrics import best, units_of, value_range
from tracekit.units import Unit, converted, squared_points
from tracekit.wording import counted

T = TypeVar("T")
_KEPT = {"fraction": "as a fraction", "percent": "in percent"}
_POINTS = re.compile(r"\s*(pts?|points?)(²|\^2)?$", re.IGNORECASE)


@dataclass(frozen=True)
class Sides(Generic[T]):
    """One thing, as each of the two traces has it."""

    a: T
    b: T

    def items(self) -> list[tuple[str, T]]:
        return [("A", self.a), ("B", self.b)]


@dataclass(frozen=True)
class CurveDiff:
    """Every figure is in the unit of A's curve, and is taken over the rounds that both curves have, if there are any.

    `mse` and `mean_gap` leave out NaN and infinite values, and are None when that leaves nothing.
    """

    mse: float | None
    mean_gap: float | None
    """B minus A."""
    best: Sides[float | None]
    last: Sides[float | None]
    rounds: int
    """How many rounds `mse` is the mean of."""
    last_round: int | None
    """The last of those."""
    diverged: int
    """Rounds in which a curve is NaN or infinite and the other is not the same."""
    missing: Sides[str | None]
    """The training rounds in which a curve should have a value, going by the other, but has none."""
    worst_mse: float | None
    """The largest MSE that any curve could have to A's, if the metric is bounded."""
    unit: Unit | None
    notes: tuple[str, ...]


def compare_curves(name: str, a: Curve, b: Curve, *, one_unit: bool = False) -> CurveDiff:
    """Compare two curves of the metric `name`, round by round. They may be known to be in `one_unit`."""
    notes = []
    unit, other = units_of(name, [a, b], (0, 1) if one_unit else ())
    if unit and other and unit != other:
        b = Curve(b.rounds, converted(b.values, other, unit))
        notes.append(f"A keeps it {_KEPT[unit]} and B {_KEPT[other]}, so B was converted.")
    in_a, in_b = match(a.rounds, b.rounds)
    x, y, rounds = a.values[in_a], b.values[in_b], a.rounds[in_a]
    if len(in_a) < max(len(a.rounds), len(b.rounds)):
        shared = f"only the {counted(len(in_a), 'round')} in both can be compared" if len(in_a) else "none is in both"
        notes.append(f"A has {span(a.rounds)} and B has {span(b.rounds)}; {shared}.")
    # One run's best of 100 rounds says nothing beside the other's best of 10.
    shown = (Curve(rounds, x), Curve(rounds, y)) if len(rounds) else (a, b)
    for side, values in (("A", x), ("B", y)):
        if len(broken := rounds[~np.isfinite(values)]):
            notes.append(f"{side} is NaN or infinite in {span(broken)}, which the MSE and the gap leave out.")
    finite = np.isfinite(x) & np.isfinite(y)
    with np.errstate(over="ignore", invalid="ignore"):
        gaps = y[finite] - x[finite]
        mse, mean_gap = (float(np.mean(gaps**2)), float(gaps.mean())) if gaps.size else (None, None)
    return CurveDiff(
        mse=mse,
        mean_gap=mean_gap,
        best=Sides(*(found[1] if (found := best(name, curve)) else None for curve in shown)),
        last=Sides(*(float(curve.values[-1]) if len(curve.values) else None for curve in shown)),
        rounds=gaps.size,
        last_round=int(rounds[finite][-1]) if gaps.size else None,
        diverged=int((~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))).sum()),
        missing=_missing(a.rounds, b.rounds),
        worst_mse=_worst_mse(name, x[finite], unit),
        unit=unit or other,
        notes=tuple(notes),
    )


def _missing(a: Ints, b: Ints) -> Sides[str | None]:
    """B must have each of A's rounds. A may be evaluated less often than B, but must keep its own pace to B's end."""
    a, b = a[a > 0], b[b > 0]
    steps = np.diff(a, prepend=0)
    pace = np.median(steps) if len(a) else 1
    lacking = [b[b >= a.max(initial=0) + pace], np.setdiff1d(a, b)]
    return Sides(*(span(rounds) if len(rounds) else None for rounds in lacking))


def _worst_mse(name: str, values: Floats, unit: Unit | None) -> float | None:
    bounds = value_range(name, values, unit)
    if bounds is None or not len(values):
        return None
    return float(np.mean(np.maximum(values - bounds[0], bounds[1] - values) ** 2))


def span(rounds: Ints) -> str:
    """Rising round numbers in a few words."""
    if len(rounds) < 2:
        return f"round {rounds[0]}" if len(rounds) else "no rounds"
    if rounds[-1] - rounds[0] + 1 == len(rounds):
        return f"rounds {rounds[0]} to {rounds[-1]}"
    return f"{len(rounds):,} of rounds {rounds[0]} to {rounds[-1]}"


def comparable(a: Trace, b: Trace) -> str | None:
    """Why the distance between the traces' curves says nothing about fidelity, or None if nothing speaks against it.

    A trace that does not name its data set or model cannot be taken to have used the one that the other names.
    """
    reasons = []
    for noun, x, y in (("data set", a.run.dataset, b.run.dataset), ("model", a.run.workload, b.run.workload)):
        if x and y and x.casefold() != y.casefold():
            reasons.append(f"the {noun}s differ ({x} and {y})")
        elif bool(x) != bool(y):
            reasons.append(f"only one trace names its {noun} ({x or y})")
    return ", and ".join(reasons) or None


@dataclass(frozen=True)
class Gate:
    """The verdict on one metric. `limit` and `mse` are in the metric's own unit, squared."""

    metric: str
    limit: float
    mse: float | None
    passed: bool
    reason: str


def judge(name: str, curve: CurveDiff, given: float | str, incomplete: str | None) -> Gate:
    """Hold `curve` to the limit `given`, which is in the metric's own unit, or text such as "2pt" in squared points.

    It passes only on evidence. `incomplete` says what is missing from the runs as a whole, if anything is.
    """
    limit, scale, points = _read_limit(name, curve, str(given).strip())
    # Round 0 alone proves nothing: two runs from one initial model agree there however they train.
    if not curve.diverged and (curve.mse is None or curve.last_round == 0):
        raise TracekitError(
            f"The MSE of {name} cannot be judged: the traces share no training round with a finite value of it. "
            + " ".join(curve.notes)
        )
    if curve.worst_mse is not None and limit >= curve.worst_mse:
        advice = "Choose a lower one."
        if curve.unit == "fraction" and not points:
            advice = f"It is kept as a fraction: for the squared points of the table, write {name}={limit:g}pt."
        raise TracekitError(
            f"The limit of {limit * scale:g}{points} on the MSE of {name} cannot fail, since no curve is further than "
            f"{curve.worst_mse * scale:.3g}{points} from A's. {advice}"
        )
    faults = [incomplete] if incomplete else []
    faults += [f"{side} has no value in {rounds}" for side, rounds in curve.missing.items() if rounds]
    if curve.diverged:
        faults.append(f"in {counted(curve.diverged, 'round')} one run is NaN or infinite and the other is not")
    if faults or curve.mse is None:
        return Gate(name, limit, curve.mse, False, "; ".join(faults))
    passed = curve.mse <= limit
    measured = f"MSE {curve.mse * scale:.6g}{points} over {counted(curve.rounds, 'round')}"
    verdict = f"{measured} is {'within' if passed else 'above'} {limit * scale:g}"
    if curve.unit == "fraction" and not points:
        verdict += f", which is {squared_points(limit, curve.unit):g} points²"
    return Gate(name, limit, curve.mse, passed, verdict)


def _read_limit(name: str, curve: CurveDiff, text: str) -> tuple[float, float, str]:
    """The limit in the metric's own unit, and the factor and the suffix that show an MSE as the limit was given."""
    bare = _POINTS.sub("", text)
    try:
        limit = float(bare)
    except ValueError:
        limit = math.nan
    if not 0 <= limit < math.inf:
        raise TracekitError(
            f"The limit on the MSE of {name} must be a finite number, 0 or more, not {text!r}. "
            "Write it as 0.0002, or in squared percentage points as 2pt."
        )
    if bare == text:
        return limit, 1, ""
    if curve.unit is None:
        raise TracekitError(f"{name} is not an accuracy between 0 and 100%. Give its limit as a plain number.")
    scale = squared_points(1, curve.unit)
    return limit / scale, scale, " points²"
