"""Arrays as people save them, brought into one form. What cannot be is a ValueError that says why."""

import re

import numpy as np

from tracekit.labels import label_name
from tracekit_torch.workload.data.splits import Source
from tracekit_torch.workload.jobs import Array

_CHANNELS = (1, 3, 4)


def tidy(source: Source) -> tuple[Source, tuple[str, ...]]:
    """The source with class numbers for labels, and pictures or standardized vectors for samples; and its classes."""
    x_train, y_train, x_test, y_test = source
    for split, x, y in (("training", x_train, y_train), ("test", x_test, y_test)):
        if not x.ndim or not x.size:
            raise ValueError(f"it has no {split} samples")
        if y.shape[:1] != x.shape[:1]:
            raise ValueError(f"it has {len(x):,} {split} samples, but labels of shape {y.shape}")
        if x.dtype.kind not in "buif" or (x.dtype.kind == "f" and not np.isfinite([x.min(), x.max()]).all()):
            raise ValueError(f"its {split} samples must all be finite numbers")
    if x_train.shape[1:] != x_test.shape[1:]:
        raise ValueError(f"a training sample has shape {x_train.shape[1:]} and a test sample {x_test.shape[1:]}")
    x_train, x_test = _vectors(x_train, x_test) if x_train.ndim <= 2 else _pictures(x_train, x_test)
    (train_names, y_train), (test_names, y_test) = _labels(y_train), _labels(y_test)
    classes = _in_order({*train_names, *test_names})
    numbers = {name: number for number, name in enumerate(classes)}
    y_train = np.array([numbers[name] for name in train_names], np.int64)[y_train]
    y_test = np.array([numbers[name] for name in test_names], np.int64)[y_test]
    return Source(x_train, y_train, x_test, y_test), classes


def _vectors(train: Array, test: Array) -> tuple[Array, Array]:
    # At a fixed learning rate, features in their own units would either diverge or not be learnt.
    train, test = train.reshape(len(train), -1), test.reshape(len(test), -1)
    mean, spread = train.mean(0, dtype=np.float64), train.std(0, dtype=np.float64)
    spread[train.min(0) == train.max(0)] = 1
    return ((train - mean) / spread).astype(np.float32), ((test - mean) / spread).astype(np.float32)


def _pictures(train: Array, test: Array) -> tuple[Array, Array]:
    train, test = _channels_first(train), _channels_first(test)
    if train.dtype == test.dtype == np.uint8:
        return train, test
    (low, high), (test_low, test_high) = _range(train), _range(test)
    if (low, high) in ((0, 1), (0, 255)) and (test_low, test_high) in ((0, 1), (0, 255)) and high != test_high:
        raise ValueError(f"its training pixels go up to {high:g} and its test pixels to {test_high:g}")
    return _bytes(train, low, high), _bytes(test, low, high)


def _channels_first(pictures: Array) -> Array:
    if pictures.ndim == 3:
        return pictures[:, None]
    if pictures.ndim == 4 and pictures.shape[3] in _CHANNELS:
        return pictures.transpose(0, 3, 1, 2)[:, :3]
    if pictures.ndim == 4 and pictures.shape[1] in _CHANNELS:
        return pictures[:, :3]
    raise ValueError(f"a sample of shape {pictures.shape[1:]} is neither a vector nor a grey, RGB or RGBA picture")


def _range(pictures: Array) -> tuple[float, float]:
    """The values that stand for black and white."""
    low, high = float(pictures.min()), float(pictures.max())
    if low >= 0 and high <= 255:
        return 0, (1 if high <= 1.01 else 255)  # Resampling can overshoot 1 a little.
    return min(low, 0), max(high, 0)


def _bytes(pictures: Array, low: float, high: float) -> Array:
    result = np.empty(pictures.shape, np.uint8)
    for start in range(0, len(pictures), 256):
        part = pictures[start : start + 256].astype(np.float32)
        result[start : start + 256] = np.rint((part - low) * (255 / (high - low))).clip(0, 255)
    return result


def _labels(labels: Array) -> tuple[list[str], Array]:
    """The labels' names, and each sample's position among them."""
    labels = labels.reshape(len(labels), -1)
    if labels.shape[1] != 1:
        if labels.dtype.kind not in "buif" or (labels.sum(1) != 1).any() or (labels.max(1) != 1).any():
            raise ValueError("each sample must have one label, or a one-hot row")
        labels = labels.argmax(1)
    if labels.dtype.kind not in "buifSU" or (labels.dtype.kind == "f" and not np.isfinite(labels).all()):
        raise ValueError("its labels must all be strings or finite numbers")
    values, positions = np.unique(labels.ravel(), return_inverse=True)
    return [label_name(value) for value in values], positions


def _in_order(names: set[str]) -> tuple[str, ...]:
    numeric = all(re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) for name in names)
    return tuple(sorted(names, key=lambda name: (float(name) if numeric else 0, name)))
