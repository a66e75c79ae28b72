"""The MLP's passes."""

import numpy as np

from tracekit_torch.workload.jobs import Array
from tracekit_torch.workload.kernels.dense import Dense
from tracekit_torch.workload.kernels.parameters import Parameters


class Mlp:
    largest_batch = 512

    def __init__(self, parameters: Parameters, gradient: Parameters, size: int) -> None:
        self._dense = Dense(list(parameters.layers.values()), list(gradient.layers.values()), size)

    @staticmethod
    def prepare(samples: Array) -> Array:
        """(samples, features + 1), ending in the 1 that meets the bias."""
        prepared = np.ones((len(samples), samples.shape[1] + 1), np.float32)
        np.divide(samples, np.float32(255 if samples.dtype == np.uint8 else 1), prepared[:, :-1])
        return prepared

    def forward(self, prepared: Array) -> Array:
        return self._dense.forward(prepared.T)

    def backward(self, prepared: Array, rows: Array, crops: Array | None, targets: Array) -> Array:
        return self._dense.backward(prepared.take(rows, 0).T, targets)[0]
