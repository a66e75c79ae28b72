"""The models' forward and backward passes for the CPU, written out in numpy.

These models are so small that autograd, an optimizer object and general convolution routines cost several times
their arithmetic. Inside the passes, every array has the samples of a batch along its last axis.
"""

import math
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from threadpoolctl import ThreadpoolController

from tracekit.errors import TracekitError
from tracekit_torch.workload.jobs import CROPS, MARGIN, REFLECTED, Setup, Weights
from tracekit_torch.workload.models import layer_shapes
from tracekit_torch.workload.samples import SIDE, Array

_KERNEL = 5
_STRIP = _KERNEL + 1
_RUN = np.dtype(f"V{3 * SIDE}")
_BUFFER_SIZE = 1024


class Network:
    """A model with its weights, its gradient and the scratch space of its passes, for one thread at a time."""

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

    def _kernel(self, size: int) -> "Cnn | Mlp":
        if size not in self._kernels:
            self._kernels[size] = self._kind(self.parameters, self.gradient, size)
        return self._kernels[size]


class Parameters:
    """A model's weights in one flat buffer, so that an optimizer step is a few calls whatever the layers.

    `flat` holds one matrix a layer. A row is one output's weights and then its bias, which meets an input of 1.
    """

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        sizes = [shape[0] * (math.prod(shape[1:]) + 1) for shape in shapes.values()]
        self.flat = np.zeros(sum(sizes), np.float32)
        parts = np.split(self.flat, np.cumsum(sizes)[:-1])
        self.layers = {name: part.reshape(shapes[name][0], -1) for name, part in zip(shapes, parts, strict=True)}

    def load(self, weights: Mapping[str, Array]) -> None:
        for name, view in self._views().items():
            if name not in weights or weights[name].shape != view.shape:
                raise TracekitError(f"The weights are for another model or data set: {name} must be {view.shape}.")
            view[...] = weights[name]

    def weights(self) -> Weights:
        return {name: view.copy() for name, view in self._views().items()}

    def _views(self) -> Weights:
        views = {}
        for name, layer in self.layers.items():
            views[f"{name}.weight"] = layer[:, :-1].reshape(self._shapes[name])
            views[f"{name}.bias"] = layer[:, -1]
        return views


class Mlp:
    """The MLP's passes, for batches of one size."""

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


class Cnn:
    """The CNN's passes from the augmentation to the loss, for batches of one size."""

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


class Dense:
    """Fully connected layers with ReLU between them: all of the MLP, and the top of the CNN.

    Inputs are (features + 1, size), and their last row is all ones.
    """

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


class Convolution:
    """A 5x5 convolution with 2x2 max-pooling and ReLU, from `inputs`, which the caller fills, to `outputs`.

    Pictures are (width, channels, height, samples). The input is copied once into strips, the six rows under each row
    of pooling windows. Five neighbouring columns of those strips already form a matrix, and one product with it gives
    a column of the output for both rows of every window. That triples the input, where the usual unfolding takes
    twenty-five times its size.
    """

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


@contextmanager
def kernel_settings() -> Iterator[None]:
    """Set numpy up for the passes, in the calling thread. It gives no warnings: divergence shows in the loss."""
    # With its default buffer, numpy copies the rows of a broadcast that it could work on in place.
    before = np.setbufsize(_BUFFER_SIZE)
    try:
        with _one_thread(), np.errstate(all="ignore"):
            yield
    finally:
        np.setbufsize(before)


_lock = threading.Lock()
_limit = ExitStack()
_users = 0


@contextmanager
def _one_thread() -> Iterator[None]:
    """Matrix products on one thread, so that results do not depend on the number of cores.

    The limit holds for the whole process, so the last of the threads that are inside this block lifts it.
    """
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")
