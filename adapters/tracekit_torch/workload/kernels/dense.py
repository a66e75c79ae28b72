"""Fully connected layers with ReLU between them, and cross-entropy: all of the MLP, and the top of the CNN."""

from collections.abc import Sequence

import numpy as np

from tracekit_torch.workload.jobs import Array


class Dense:
    """The passes for batches of one size. Inputs are (features + 1, size), and their last row is all ones."""

    def __init__(self, layers: Sequence[Array], gradients: Sequence[Array], size: int) -> None:
        self._layers, self._gradients = layers, gradients
        self._hidden = [np.ones((len(layer) + 1, size), np.float32) for layer in layers[:-1]]
        # ReLU against an array of zeros is several times faster than against a scalar.
        self._steps = [
            (layer, hidden[:-1], hidden, np.zeros_like(hidden))
            for layer, hidden in zip(layers[:-1], self._hidden, strict=True)
        ]
        self._size = np.array(size, np.float32)

    def forward(self, inputs: Array) -> Array:
        """The logits, (classes, size)."""
        for layer, sums, hidden, zeros in self._steps:
            layer.dot(inputs, sums)
            inputs = np.maximum(hidden, zeros, out=hidden)
        return self._layers[-1].dot(inputs)

    def backward(self, inputs: Array, targets: Array) -> tuple[Array, Array]:
        """Write the mean loss's gradients. Returns each sample's loss, and the gradient at the first layer's output."""
        delta = self.forward(inputs)
        losses = cross_entropy(delta, targets)
        delta /= self._size
        for index in range(len(self._hidden), 0, -1):
            hidden = self._hidden[index - 1]
            delta.dot(hidden.T, self._gradients[index])
            delta = self._layers[index].T.dot(delta)
            delta *= np.sign(hidden)
            delta = delta[:-1]
        delta.dot(inputs.T, self._gradients[0])
        return losses, delta


def cross_entropy(logits: Array, targets: Array) -> Array:
    """Each sample's loss. `logits`, which must be contiguous, turn into its gradient."""
    flat, places = logits.ravel(), np.arange(len(targets))
    places += targets * len(targets)
    logits -= np.maximum.reduce(logits)
    chosen = flat[places]
    totals = np.add.reduce(np.exp(logits, logits))
    logits /= totals
    flat[places] -= 1
    return np.log(totals) - chosen
