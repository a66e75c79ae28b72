"""The clients' mean update, summed reply by reply so that it takes the memory of one model."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit_flower.probe.updates import view
from tracekit_flower.recorder.exchanges import Model


class MeanUpdate:
    """The weighted mean of returned models minus the models sent."""

    def __init__(self) -> None:
        self.clients = 0
        self._weight = 0.0
        self._sums: dict[tuple[str, int], NDArray[np.float64]] = {}

    def add(self, sent: Model, returned: Model, weight: float) -> None:
        pairs = _pairs(sent, returned)
        if not pairs:
            return
        self.clients += 1
        self._weight += weight
        with np.errstate(all="ignore"):
            for name, (old, new) in pairs.items():
                update = np.subtract(new.ravel(), old.ravel(), dtype=np.float64)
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


def _pairs(sent: Model, returned: Model) -> dict[str, tuple[NDArray[Any], NDArray[Any]]]:
    """The floating-point arrays before and after, as for a client's own norm. None unless the models correspond."""
    if sent.keys() != returned.keys():
        return {}
    pairs = {}
    for name, data in returned.items():
        try:
            old, new = view(sent[name]), view(data)
        except Exception:  # NumPy's header parser has no one error for bytes that are not an array.
            return {}
        if old is None or new is None or old.shape != new.shape:
            return {}
        if new.dtype.kind == old.dtype.kind == "f":
            pairs[name] = (old, new)
    return pairs
