"""The mean of paired differences, with its 95% interval."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

LEAST_PAIRS = 3


@dataclass(frozen=True)
class Interval:
    """The bounds are NaN with too few pairs to tell."""

    mean: float
    low: float
    high: float
    pairs: int

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def all_zero(self) -> bool:
        return self.low == self.high == 0


def paired_interval(differences: Iterable[float]) -> Interval:
    """Student's t interval. Pairs that have no finite difference are left out.

    >>> round(paired_interval([1, 2, 3]).high, 2)
    4.48
    """
    values = np.array([value for value in differences if math.isfinite(value)])
    with np.errstate(over="ignore", invalid="ignore"):
        mean, reach = float(values.mean()) if len(values) else math.nan, math.nan
        if len(values) >= LEAST_PAIRS:
            reach = float(stdtrit(len(values) - 1, 0.975) * values.std(ddof=1) / math.sqrt(len(values)))
    return Interval(mean, mean - reach, mean + reach, len(values))
