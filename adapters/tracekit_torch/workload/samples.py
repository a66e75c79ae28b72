"""A data set as a model takes it, and pictures in the size that each model needs.

Pictures are uint8, (n, channels, height, width), with 1 or 3 channels.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
SIDE = 32
SMALL_SIDE = 14
MNIST_SHAPE = (1, 28, 28)
_BRIGHTNESS = np.array([0.299, 0.587, 0.114], np.float32)


@dataclass(frozen=True, eq=False)
class Split:
    """The training samples, or the test samples."""

    targets: Array
    """Each sample's class number."""
    take: Callable[[Array], Array]
    """The samples at some indices: (n, 3, 32, 32) for the CNN, (n, features) for the MLP. Pictures are uint8."""
    endless: bool = False
    """Whether indices go on past the end: each further lap has new samples, whose classes are `targets` again."""

    def labels(self, indices: Array) -> Array:
        """The class numbers at some indices."""
        return self.targets[indices % len(self.targets) if self.endless else indices]


@dataclass(frozen=True, eq=False)
class Data:
    """A data set, ready for one model."""

    name: str
    """The same wherever the data is kept, and never a path."""
    classes: tuple[str, ...]
    train: Split
    test: Split
    central: int
    """How many of the first test samples make up the central test set."""

    @property
    def train_targets(self) -> Array:
        return self.train.targets

    @property
    def test_targets(self) -> Array:
        return self.test.targets

    @cached_property
    def features(self) -> int:
        """Values in one sample."""
        return self.train.take(np.zeros(1, np.int64)).size


def for_cnn(pictures: Array) -> Array:
    """3x32x32. Grey 28x28 pictures get a black border, and other sizes are resized."""
    if pictures.shape[1:] == MNIST_SHAPE:
        pictures = np.pad(pictures, ((0, 0), (0, 0), (2, 2), (2, 2)))
    pictures = resized(pictures, SIDE)
    return pictures if pictures.shape[1] == 3 else pictures.repeat(3, axis=1)


def for_mlp(pictures: Array) -> Array:
    """14x14 grey, flat."""
    small = resized(pictures, SMALL_SIDE)
    if small.shape[1] == 3:
        small = np.rint(np.einsum("nchw,c->nhw", small, _BRIGHTNESS)).astype(np.uint8)
    return small.reshape(len(small), SMALL_SIDE**2)


def resized(pictures: Array, side: int) -> Array:
    """Square pictures in which each pixel is the mean of the area that it covers."""
    count, channels, height, width = pictures.shape
    if (height, width) == (side, side):
        return pictures
    down, across = _overlaps(height, side), _overlaps(width, side).T.copy()
    result = np.empty((count, channels, side, side), np.uint8)
    step = max(1, 2**17 // (channels * height * width))
    for start in range(0, count, step):
        # The overlaps are whole numbers, so these sums do not depend on the order in which they are added up.
        sums = down @ (pictures[start : start + step].astype(np.float64) @ across)
        result[start : start + step] = np.rint(sums / (height * width))
    return result


def _overlaps(old: int, new: int) -> Array:
    """How much of each old pixel lies in each new one, (new, old), in units that make every row add up to `old`."""
    edges, old_edges = np.arange(new + 1)[:, None] * old, np.arange(old + 1) * new
    shared = np.minimum(edges[1:], old_edges[1:]) - np.maximum(edges[:-1], old_edges[:-1])
    return shared.clip(0).astype(np.float64)
