"""A limit on a curve's MSE, for CI. It passes only on evidence."""

import math
from dataclasses import dataclass

from tracekit.comparison.curves import CurveDiff
from tracekit.errors import TracekitError
from tracekit.wording import counted


@dataclass(frozen=True)
class Gate:
    """The verdict on one metric. `limit` and `mse` are in the metric's own unit, squared."""

    metric: str
    limit: float
    mse: float | None
    passed: bool
    reason: str


def judge(name: str, curve: CurveDiff, limit: float) -> Gate:
    if not 0 <= limit < math.inf:
        raise TracekitError(f"The limit on the MSE of {name} must be a finite number, 0 or more, not {limit}.")
    if curve.diverged:
        reason = f"in {counted(curve.diverged, 'round')} one run is NaN or infinite and the other is not"
        return Gate(name, limit, curve.mse, False, reason)
    # Round 0 alone proves nothing: two runs from one initial model agree there however they train.
    if curve.mse is None or curve.last_round == 0:
        raise TracekitError(
            f"The MSE of {name} cannot be judged: the traces share no training round with a finite value of it. "
            + " ".join(curve.notes)
        )
    passed = curve.mse <= limit
    reason = f"MSE {curve.mse:.6g} over {counted(curve.rounds, 'round')} is {'within' if passed else 'above'} {limit:g}"
    return Gate(name, limit, curve.mse, passed, reason)
