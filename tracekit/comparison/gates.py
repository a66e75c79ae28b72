"""A limit on a curve's MSE, for CI. It passes only on evidence."""

import math
import re
from dataclasses import dataclass

from tracekit.comparison.curves import CurveDiff
from tracekit.errors import TracekitError
from tracekit.statistics.metrics import display_scale
from tracekit.wording import counted

_POINTS = re.compile(r"\s*(pts?|points?)(²|\^2)?$", re.IGNORECASE)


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

    `incomplete` says what is missing from the runs as a whole, if anything is.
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
    for side, rounds in (("A", curve.missing.a), ("B", curve.missing.b)):
        if rounds:
            faults.append(f"{side} has no value in {rounds}")
    if curve.diverged:
        faults.append(f"in {counted(curve.diverged, 'round')} one run is NaN or infinite and the other is not")
    if faults or curve.mse is None:
        return Gate(name, limit, curve.mse, False, "; ".join(faults))
    passed = curve.mse <= limit
    measured = f"MSE {curve.mse * scale:.6g}{points} over {counted(curve.rounds, 'round')}"
    verdict = f"{measured} is {'within' if passed else 'above'} {limit * scale:g}"
    if curve.unit == "fraction" and not points:
        verdict += f", which is {limit * display_scale(curve.unit) ** 2:g} points²"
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
    scale = display_scale(curve.unit) ** 2
    return limit / scale, scale, " points²"
