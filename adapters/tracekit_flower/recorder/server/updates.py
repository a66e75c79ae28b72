"""The clients' mean update, summed reply by reply so that it takes the memory of one model."""

import math

import numpy as np
from numpy.typing import NDArray

from tracekit_flower.recorder.server.messages import Report
from tracekit_flower.recorder.updates import Model, Pairs, distance, dot, pairs


def _pairs(before: Model, after: Model) -> Pairs:
    try:
        return pairs(before, after)
    except Exception:  # NumPy's header parser has no one error for bytes that are not an array.
        return {}


class MeanUpdate:
    """The weighted mean of returned models minus the models sent."""

    def __init__(self) -> None:
        self.clients = 0
        self._weight = 0.0
        self._known = True
        self._sums: dict[tuple[str, int], NDArray[np.float64]] = {}

    def add(self, sent: Model, returned: Model, weight: float, report: Report | None = None) -> None:
        """Add one client's update. If what it returned is not its model, the mean is unknown."""
        if not returned:
            return
        arrays = _pairs(sent, returned)
        if report is None or not report.measured:
            self._known = self._known and distance(arrays) is not None
        else:
            self._known = self._known and bool(arrays) and report.update_norm is not None
        self.clients += 1
        self._weight += weight
        with np.errstate(all="ignore"):
            for name, (old, new) in arrays.items():
                update = np.subtract(new, old, dtype=np.float64)
                update *= weight
                if (key := (name, update.size)) in self._sums:
                    self._sums[key] += update
                else:
                    self._sums[key] = update

    def norm(self) -> float | None:
        if not self._weight or not self._known:
            return None
        with np.errstate(all="ignore"):
            return math.sqrt(sum(dot(total, total) for total in self._sums.values())) / self._weight

    def were_models(self, sent: Model, following: Model) -> bool | None:
        """Whether the server took the replies for models, as it went from `sent` to `following`. None if in doubt.

        It steps towards the mean of models, but along the mean of differences or gradients. This tells them apart where
        a client's own arrays cannot, as in the rounds after a start from zero.
        """
        products = np.zeros((3, 3))
        with np.errstate(all="ignore"):
            for name, (old, new) in _pairs(sent, following).items():
                if (name, old.size) in self._sums:
                    towards = self._sums[name, old.size] / self._weight
                    vectors = np.subtract(new, old, dtype=np.float64), towards, towards + old
                    products += [[dot(first, second) for second in vectors] for first in vectors]
            step, sizes = products[0, 0], products.diagonal()[1:]
            if not 0 < step < math.inf:
                return None
            # How far the step is from each reading, in length and in direction.
            miss_as_models, miss_as_steps = (step - 2 * products[0, 1:] + sizes) / step
            as_models, as_steps = np.nan_to_num(products[0, 1:] / np.sqrt(step * sizes))
        if miss_as_models < 0.01:
            return True if miss_as_steps > 0.1 else None
        if miss_as_steps < 1e-6 or 1 - abs(as_steps) < min(0.1, (1 - as_models) / 4 - 1e-6):
            return False
        return True if as_models > abs(as_steps) + 0.1 else None
