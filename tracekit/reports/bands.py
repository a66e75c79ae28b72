"""A line and its noise band, from one run's curve or from several."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from tracekit.format.columns import Ints
from tracekit.format.trace import Curve
from tracekit.statistics.labels import Floats

_WINDOW = 9
# Matplotlib's axes overflow near the largest floats, which a diverging loss can reach.
_DRAWABLE = 1e150


class Band(NamedTuple):
    """`noise` is one standard deviation, and NaN where there is too little to tell."""

    rounds: Ints
    values: Floats
    noise: Floats


def band_of(curves: Sequence[Curve]) -> Band:
    """The mean of `curves` in the rounds that all have, and their spread; for one curve, its own jitter."""
    rounds = reduce(np.intersect1d, (curve.rounds for curve in curves))
    values = np.array([curve.values[np.isin(curve.rounds, rounds)] for curve in curves])
    values = np.where(np.abs(values) < _DRAWABLE, values, np.nan)
    noise = values.std(axis=0, ddof=1) if len(curves) > 1 else _jitter(values[0])
    return Band(rounds, values.mean(axis=0), noise)


def _jitter(values: Floats) -> Floats:
    if len(values) < _WINDOW + 2:
        return np.full(len(values), np.nan)
    # Second differences take out the trend. Of independent noise they have six times the variance, and their
    # median size, 0.6745 deviations, is not thrown by the sharp bend with which most curves begin.
    windows = np.lib.stride_tricks.sliding_window_view(np.abs(np.diff(values, 2)), _WINDOW)
    return np.pad(np.median(windows, axis=1) / 0.6745 / np.sqrt(6), _WINDOW // 2 + 1, "edge")
