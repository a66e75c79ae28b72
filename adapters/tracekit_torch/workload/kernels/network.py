"""A model with its weights, its gradient and the scratch space of its passes."""

from collections.abc import Mapping

import numpy as np

from tracekit_torch.workload.jobs import Array, Setup
from tracekit_torch.workload.kernels.cnn import Cnn
from tracekit_torch.workload.kernels.mlp import Mlp
from tracekit_torch.workload.kernels.parameters import Parameters
from tracekit_torch.workload.models import layer_shapes


class Network:
    """For one thread at a time."""

    def __init__(self, setup: Setup, weights: Mapping[str, Array]) -> None:
        shapes = layer_shapes(setup)
        self.parameters, self.gradient = Parameters(shapes), Parameters(shapes)
        self.parameters.load(weights)
        self._kind = Cnn if setup.model == "cnn" else Mlp
        self._kernels: dict[int, Cnn | Mlp] = {}

    def prepare(self, samples: Array) -> Array:
        """Samples in the form that the passes read fastest."""
        return self._kind.prepare(samples)

    def forward(self, prepared: Array) -> Array:
        """The logits, (classes, samples)."""
        return self._kernel(len(prepared)).forward(prepared)

    def backward(self, prepared: Array, rows: Array, crops: Array | None, targets: Array) -> Array:
        """Write the gradient of the batch's mean loss to `gradient`, and return each sample's loss."""
        size, most = len(rows), self._kind.largest_batch
        if size <= most:
            return self._kernel(size).backward(prepared, rows, crops, targets)
        # A large batch goes through in parts, whose scratch space fits the processor's cache.
        total, losses = np.zeros_like(self.gradient.flat), []
        for part in (slice(start, start + most) for start in range(0, size, most)):
            losses.append(self.backward(prepared, rows[part], None if crops is None else crops[part], targets[part]))
            total += self.gradient.flat * (len(losses[-1]) / size)
        self.gradient.flat[...] = total
        return np.concatenate(losses)

    def _kernel(self, size: int) -> Cnn | Mlp:
        if size not in self._kernels:
            self._kernels[size] = self._kind(self.parameters, self.gradient, size)
        return self._kernels[size]
