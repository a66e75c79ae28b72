"""From `--data` to a data set: arrays as people save them, brought into the one form that the models take."""

import re
import zlib
from functools import lru_cache

import numpy as np

from tracekit.errors import TracekitError
from tracekit.labels import label_name
from tracekit_torch.workload.jobs import DATA_NAMES, Setup
from tracekit_torch.workload.samples import SIDE, Array, Data, Split, for_cnn, for_mlp, resized
from tracekit_torch.workload.sources import RawData, read_source
from tracekit_torch.workload.synthetic import synthetic_data

_FASHION_CHECKSUM = 0xC9293D1E
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)
_CHANNELS = (1, 3, 4)


def load_data(setup: Setup) -> Data:
    """The setup's data, read once a process for as long as its files stay the same."""
    return _load(setup.data, setup.model, setup.synthetic, setup.changed_at)


@lru_cache(2)
def _load(data: str, model: str, needs: tuple[tuple[str, int, int], ...], changed_at: int) -> Data:
    if data == "synthetic":
        return synthetic_data(model, needs)
    try:
        source, classes = _tidied(read_source(data))
    except (OSError, ValueError) as error:
        raise TracekitError(f"Cannot train on {data}: {error}.") from error
    if model == "cnn" and source.x_train.ndim == 2:
        raise TracekitError(f"{data} holds feature vectors, and the CNN needs pictures. Use --model mlp.")
    checksum = _checksum(source)
    if checksum == _FASHION_CHECKSUM and classes == tuple("0123456789"):
        name, classes = "fashion-mnist", _FASHION_CLASSES
    else:
        name = data if data in DATA_NAMES else f"custom-{checksum:08x}"
    train, test = _split(source.x_train, source.y_train, model), _split(source.x_test, source.y_test, model)
    return Data(name, classes, train, test, len(test.targets))


def _checksum(source: RawData) -> int:
    checksum = 0
    for array in source:
        for start in range(0, len(array), 1024):
            checksum = zlib.crc32(np.ascontiguousarray(array[start : start + 1024]).data, checksum)
    return checksum


def _split(samples: Array, targets: Array, model: str) -> Split:
    if model == "mlp":
        return Split(targets, (samples if samples.ndim == 2 else for_mlp(samples)).__getitem__)
    # Small pictures are widened a job at a time, which keeps Fashion-MNIST at a quarter of the size.
    pictures = resized(samples, SIDE) if samples[0, 0].size > SIDE**2 else samples
    return Split(targets, lambda indices: for_cnn(pictures[indices]))


def _tidied(source: RawData) -> tuple[RawData, tuple[str, ...]]:
    """The source with class numbers for labels, and pictures or standardized vectors for samples; and its classes.

    What cannot be brought into that form raises a ValueError that says why.
    """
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
    return RawData(x_train, y_train, x_test, y_test), classes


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
