"""The mean of paired differences, with its 95% interval."""

import math
from collections.abc import Hashable, Iterable, Sequence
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
    traces: int
    """How many traces those pairs are of."""

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    @property
    def all_zero(self) -> bool:
        return self.low == self.high == 0


def paired_interval(differences: Iterable[float], traces: Sequence[Hashable]) -> Interval:
    """Student's t interval, given each pair's difference and trace. Pairs with no finite difference are left out.

    With one trace it is over the seeds. With several it is over the traces' means: the seeds of one trace share its
    fleet and its recorded run, so they are not independent evidence about other traces.

    >>> round(paired_interval([1, 2, 3], "aaa").high, 2), round(paired_interval([1, 1, 2, 2, 3, 3], "aabbcc").high, 2)
    (4.48, 4.48)
    """
    by_trace: dict[Hashable, list[float]] = {}
    for value, trace in zip(differences, traces, strict=True):
        if math.isfinite(value):
            by_trace.setdefault(trace, []).append(value)
    kept = [value for values in by_trace.values() for value in values]
    with np.errstate(over="ignore", invalid="ignore"):
        samples = np.array([np.mean(values) for values in by_trace.values()] if len(set(traces)) > 1 else kept)
        mean, reach = float(samples.mean()) if kept else math.nan, math.nan
        if len(kept) >= LEAST_PAIRS and len(samples) > 1:
            reach = float(stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / math.sqrt(len(samples)))
    return Interval(mean, mean - reach, mean + reach, len(kept), len(by_trace))


def describe_scope(traces: int) -> str:
    """What the intervals of a study of that many traces are about."""
    if traces == 1:
        return "The intervals are about this one trace, over the replays' seeds."
    return f"The intervals are about traces like these {traces}: each counts once, with the mean over its seeds."
