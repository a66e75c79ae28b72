"""A 5x5 convolution with 2x2 max-pooling and ReLU, as matrix products.

Pictures are (width, channels, height, samples). The input is copied once into strips, the six rows under each row
of pooling windows. Five neighbouring columns of those strips already form a matrix, and one product with it gives
a column of the output for both rows of every window. That triples the input, where the usual unfolding takes
twenty-five times its size.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view

from tracekit_torch.workload.jobs import Array

_KERNEL = 5
_STRIP = _KERNEL + 1


class Convolution:
    """The passes for one array of `inputs`, which the caller fills. The result is in `outputs`."""

    def __init__(self, layer: Array, gradient: Array, inputs: Array) -> None:
        side, channels, _, size = inputs.shape
        filters, columns = len(layer), side - _KERNEL + 1
        windows = columns // 2
        self._weight, self._bias = _unpacked(layer)
        self._weight_gradient, self._bias_gradient = _unpacked(gradient)

        self._source = sliding_window_view(inputs, _STRIP, 2)[:, :, ::2].transpose(0, 4, 1, 2, 3)
        self._strips = np.empty((side, _STRIP, channels, windows, size), np.float32)
        flat = self._strips.reshape(-1, windows * size)
        self._patches = sliding_window_view(flat, _KERNEL * _STRIP * channels, 0)[:: _STRIP * channels].swapaxes(1, 2)

        # Each filter appears twice, the second time one row lower.
        self._bank = np.zeros((2, filters, _KERNEL, _STRIP, channels), np.float32)
        self._bank_gradient = np.empty_like(self._bank)
        self._copies, self._copy_gradients = _copies(self._bank), _copies(self._bank_gradient)

        self._sums = np.empty((columns, 2 * filters, windows * size), np.float32)
        self._corners = self._sums.reshape(windows, 4, filters, windows, size)
        self._winners = np.empty(self._corners.shape, bool)
        self._largest = np.empty((windows, filters, windows, size), np.float32)
        self._zeros = np.zeros_like(self._largest)
        self.outputs = np.empty_like(self._largest)

    def forward(self) -> None:
        self._copies[...] = self._weight
        self._strips[...] = self._source
        np.matmul(np.asfortranarray(self._bank.reshape(self._sums.shape[1], -1)), self._patches, self._sums)
        # Adding the bias and ReLU both keep the order, so they can wait until pooling has left a quarter.
        np.maximum.reduce(self._corners, 1, out=self._largest)
        np.add(self._largest, self._bias[:, None, None], self.outputs)
        np.maximum(self.outputs, self._zeros, out=self.outputs)

    def backward(self, delta: Array) -> None:
        """Write the layer's gradient, given the gradient at `outputs`."""
        waiting = self.outputs > self._zeros
        delta = delta * waiting
        np.einsum("wfhn->f", delta, out=self._bias_gradient)
        np.equal(self._corners, self._largest[:, None], self._winners)
        # Flat areas of a picture tie. Only the first corner in reading order gets the gradient, as in PyTorch.
        for corner in (0, 2, 1, 3):
            self._winners[:, corner] &= waiting
            waiting ^= self._winners[:, corner]
        np.multiply(self._winners, delta[:, None], self._corners)
        by_column = np.matmul(self._sums, self._patches.swapaxes(1, 2))
        np.add.reduce(by_column, out=self._bank_gradient.reshape(by_column.shape[1:]))
        np.add(self._copy_gradients[0], self._copy_gradients[1], self._weight_gradient)

    def input_gradient(self) -> Array:
        """The gradient at `inputs`, after `backward`."""
        side, _, channels, windows, size = self._strips.shape
        columns, rows, _ = self._sums.shape
        mirrored = self._bank.reshape(rows, _KERNEL, -1).swapaxes(0, 1)[::-1].copy()
        strips = self._strips.reshape(side, _STRIP * channels, -1)
        for column in range(side):
            start = column - _KERNEL + 1
            first, last = max(start, 0), min(column + 1, columns)
            taps = mirrored[first - start : last - start].reshape(-1, _STRIP * channels)
            np.dot(taps.T, self._sums[first:last].reshape(len(taps), -1), strips[column])
        pairs = np.zeros((side, 2, channels, side // 2, size), np.float32)
        for pair in range(_STRIP // 2):
            pairs[:, :, :, pair : pair + windows] += self._strips[:, 2 * pair : 2 * pair + 2]
        return pairs.transpose(0, 2, 3, 1, 4).reshape(side, channels, side, size)


def _unpacked(layer: Array) -> tuple[Array, Array]:
    """Views of the weight as (filters, width, height, channels), and of the bias."""
    return layer[:, :-1].reshape(len(layer), -1, _KERNEL, _KERNEL).transpose(0, 3, 2, 1), layer[:, -1]


def _copies(bank: Array) -> Array:
    """A view of the two places where `bank` holds the weight."""
    upper = bank[:, :, :, :_KERNEL]
    return as_strided(upper, strides=(bank.strides[0] + bank.strides[3], *bank.strides[1:]))
