"""Two runs' curves of one metric, side by side."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tracekit.columns import Ints
from tracekit.comparison.matching import match
from tracekit.statistics.metrics import Unit, best, unit_of
from tracekit.trace import Curve, Trace
from tracekit.wording import counted

T = TypeVar("T")


@dataclass(frozen=True)
class Pair(Generic[T]):
    """One thing, as each of the two traces has it."""

    a: T
    b: T


@dataclass(frozen=True)
class CurveDiff:
    """Every figure is in the unit of A's curve, and is taken over the rounds that both curves have, if there are any.

    `mse` and `mean_gap` leave out NaN and infinite values, and are None when that leaves nothing.
    """

    mse: float | None
    mean_gap: float | None
    """B minus A."""
    best: Pair[float | None]
    last: Pair[float | None]
    rounds: int
    """How many rounds `mse` is the mean of."""
    last_round: int | None
    """The last of those."""
    diverged: int
    """Rounds in which a curve is NaN or infinite and the other is not the same."""
    unit: Unit | None
    notes: tuple[str, ...]


def compare_curves(name: str, a: Curve, b: Curve) -> CurveDiff:
    """Compare two curves of the metric `name`, round by round."""
    notes = []
    unit, other = unit_of(name, a.values), unit_of(name, b.values)
    if unit and other and unit != other:
        b = Curve(b.rounds, b.values / 100 if other == "percent" else b.values * 100)
        notes.append(f"A keeps it as a {unit} and B as a {other}, so B was converted.")
    in_a, in_b = match(a.rounds, b.rounds)
    if len(in_a) < max(len(a.rounds), len(b.rounds)):
        shared = f"only the {counted(len(in_a), 'round')} in both can be compared" if len(in_a) else "none is in both"
        notes.append(f"A has {span(a.rounds)} and B has {span(b.rounds)}; {shared}.")
    # One run's best of 100 rounds says nothing beside the other's best of 10.
    shown = (Curve(a.rounds[in_a], a.values[in_a]), Curve(b.rounds[in_b], b.values[in_b])) if len(in_a) else (a, b)
    x, y, rounds = a.values[in_a], b.values[in_b], a.rounds[in_a]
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
        best=Pair(*(found[1] if (found := best(name, curve)) else None for curve in shown)),
        last=Pair(*(float(curve.values[-1]) if len(curve.values) else None for curve in shown)),
        rounds=gaps.size,
        last_round=int(rounds[finite][-1]) if gaps.size else None,
        diverged=int((~finite & (x != y) & ~(np.isnan(x) & np.isnan(y))).sum()),
        unit=unit or other,
        notes=tuple(notes),
    )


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
