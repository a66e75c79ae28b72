"""The clients' mean update, summed reply by reply so that it takes the memory of one model."""

import math

import numpy as np
from numpy.typing import NDArray

from tracekit_flower.probe.updates import Model, pairs


class MeanUpdate:
    """The weighted mean of returned models minus the models sent."""

    def __init__(self) -> None:
        self.clients = 0
        self._weight = 0.0
        self._sums: dict[tuple[str, int], NDArray[np.float64]] = {}

    def add(self, sent: Model, returned: Model, weight: float) -> None:
        try:
            arrays = pairs(sent, returned)
        except Exception:  # NumPy's header parser has no one error for bytes that are not an array.
            return
        if not arrays:
            return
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
        if not self._weight:
            return None
        with np.errstate(all="ignore"):
            return math.sqrt(sum(float(np.einsum("i,i", total, total)) for total in self._sums.values())) / self._weight
