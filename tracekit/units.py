"""A metric's unit: whether an accuracy is kept as a fraction or in percent, and every conversion that follows.

Files and JSON keep a metric in its own unit. People read and type percent, points and squared points. A metric that is
no accuracy has the unit None, and is never scaled. `tracekit.statistics.metrics.unit_of` tells a curve's unit.
"""

import math
from typing import Any, Literal, TypeVar

from tracekit.wording import number

Unit = Literal["fraction", "percent"]
Values = TypeVar("Values", float, Any)
PERCENT = 100


def points(values: Values, unit: Unit | None) -> Values:
    """A value or a gap that is kept in `unit`, in percentage points."""
    return converted(values, unit, "percent")


def squared_points(values: Values, unit: Unit | None) -> Values:
    """An MSE of values that are kept in `unit`, in squared percentage points."""
    return values * PERCENT**2 if unit == "fraction" else values


def converted(values: Values, unit: Unit | None, wanted: Unit | None) -> Values:
    """A number or an array that is kept in `unit`, in the `wanted` one. It stays as it is if either is None."""
    if not unit or not wanted or unit == wanted:
        return values
    return values * PERCENT if unit == "fraction" else values / PERCENT


def measured(value: float | None, unit: Unit | None) -> str:
    """A metric's value as text. An accuracy is given in percent, however it is kept.

    >>> measured(0.009, "fraction"), measured(0.00004, "fraction"), measured(64.321, "percent")
    ('0.90%', '0.004%', '64.32%')
    """
    if value is None or unit is None or not math.isfinite(value):
        return number(value)
    percent = points(value, unit)
    return f"{percent:.2g}%" if 0 < abs(percent) < 0.1 else f"{percent:.2f}%"
