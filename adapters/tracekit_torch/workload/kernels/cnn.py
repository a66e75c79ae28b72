"""The CNN's passes, from the augmentation to the loss."""

import numpy as np

from tracekit_torch.workload.batches import CROPS, MARGIN, REFLECTED
from tracekit_torch.workload.data.pictures import SIDE
from tracekit_torch.workload.jobs import Array
from tracekit_torch.workload.kernels.convolution import Convolution
from tracekit_torch.workload.kernels.dense import Dense
from tracekit_torch.workload.kernels.parameters import Parameters

_RUN = np.dtype(f"V{3 * SIDE}")


class Cnn:
    largest_batch = 32

    def __init__(self, parameters: Parameters, gradient: Parameters, size: int) -> None:
        layers, gradients = list(parameters.layers.values()), list(gradient.layers.values())
        self._pictures = np.empty((SIDE, 3, SIDE, size), np.float32)
        self._first = Convolution(layers[0], gradients[0], self._pictures)
        self._second = Convolution(layers[1], gradients[1], self._first.outputs)
        self._dense = Dense(layers[2:], gradients[2:], size)
        self._dense_weight = layers[2]
        self._features = np.ones((layers[2].shape[1], size), np.float32)
        self._maps = self._second.outputs.transpose(1, 2, 0, 3)

    @staticmethod
    def prepare(samples: Array) -> Array:
        """(samples, width, height with its margins, channels), in which a column of any crop is one run of bytes."""
        prepared = np.empty((len(samples), SIDE, len(REFLECTED), 3), np.uint8)
        for channel in range(3):
            prepared[..., channel] = samples[:, channel].take(REFLECTED, 1).swapaxes(1, 2)
        return prepared

    def forward(self, prepared: Array) -> Array:
        return self._dense.forward(self._convolve(prepared[:, :, MARGIN:-MARGIN]))

    def backward(self, prepared: Array, rows: Array, crops: Array | None, targets: Array) -> Array:
        assert crops is not None
        top, left, flipped = crops.T
        runs = np.ndarray((len(prepared), SIDE, 2 * MARGIN + 1), _RUN, prepared, 0, prepared.strides[:3])
        cropped = runs[rows[:, None], CROPS[left, flipped], top[:, None]].view(np.uint8).reshape(-1, SIDE, SIDE, 3)
        losses, delta = self._dense.backward(self._convolve(cropped), targets)
        delta = self._dense_weight.T.dot(delta)[:-1].reshape(self._maps.shape)
        self._second.backward(delta.transpose(2, 0, 1, 3))
        self._first.backward(self._second.input_gradient())
        return losses

    def _convolve(self, pictures: Array) -> Array:
        """The dense layers' inputs, from pictures as (samples, width, height, channels)."""
        self._pictures[...] = pictures.transpose(1, 3, 2, 0)
        self._pictures /= 255
        self._first.forward()
        self._second.forward()
        self._features[:-1].reshape(self._maps.shape)[...] = self._maps
        return self._features
