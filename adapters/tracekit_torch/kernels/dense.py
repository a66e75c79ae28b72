"""Fully connected layers with ReLU between them, and cross-entropy: all of the MLP, and the top of the CNN."""

from collections.abc import Sequence

import numpy as np

from tracekit_torch.jobs import Array

_ZERO = np.zeros((), np.float32)


class Dense:
    """The passes for batches of one size. Inputs are (features + 1, size), and their last row is all ones."""

    def __init__(self, layers: Sequence[Array], gradients: Sequence[Array], size: int) -> None:
        self._layers, self._gradients = layers, gradients
        self._hidden = [np.ones((len(layer) + 1, size), np.float32) for layer in layers[:-1]]
        self._columns = np.arange(size)
        self._size = np.array(size, np.float32)

    def forward(self, inputs: Array) -> Array:
        """The logits, (classes, size)."""
        for layer, hidden in zip(self._layers, self._hidden, strict=False):
            np.dot(layer, inputs, hidden[:-1])
            inputs = np.maximum(hidden, _ZERO, out=hidden)
        return np.dot(self._layers[-1], inputs)

    def backward(self, inputs: Array, targets: Array) -> tuple[Array, Array]:
        """Write the mean loss's gradients. Returns each sample's loss, and the gradient at the first layer's output."""
        delta = self.forward(inputs)
        losses = softmax_loss(delta, targets)
        delta[targets, self._columns] -= 1
        delta /= self._size
        for index in range(len(self._hidden), 0, -1):
            hidden = self._hidden[index - 1]
            np.dot(delta, hidden.T, self._gradients[index])
            delta = np.dot(self._layers[index].T, delta)
            delta *= np.sign(hidden)
            delta = delta[:-1]
        np.dot(delta, inputs.T, self._gradients[0])
        return losses, delta


def softmax_loss(logits: Array, targets: Array) -> Array:
    """Each sample's cross-entropy. `logits` turn into probabilities."""
    logits -= np.maximum.reduce(logits)
    chosen = logits[targets, np.arange(len(targets))]
    totals = np.add.reduce(np.exp(logits, logits))
    logits /= totals
    return np.log(totals) - chosen
