"""From `--data` to a data set."""

import zlib
from functools import lru_cache
from pathlib import Path

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.workload.data.arrays import tidy
from tracekit_torch.workload.data.downloads import download
from tracekit_torch.workload.data.idx import idx_files, read_idx
from tracekit_torch.workload.data.npz import read_npz
from tracekit_torch.workload.data.pictures import SIDE, for_cnn, for_mlp, resized
from tracekit_torch.workload.data.splits import Data, Source, Split
from tracekit_torch.workload.data.synthetic import synthetic_data
from tracekit_torch.workload.jobs import DATA_NAMES, Array, Setup

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_FASHION_CHECKSUM = 0xC9293D1E
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def load_data(setup: Setup) -> Data:
    """The setup's data, read once a process for as long as its files stay the same."""
    return _load(setup.data, setup.model, setup.synthetic, setup.changed_at)


@lru_cache(2)
def _load(data: str, model: str, needs: tuple[tuple[str, int, int], ...], changed_at: int) -> Data:
    if data == "synthetic":
        return synthetic_data(model, needs)
    try:
        source, classes = tidy(_read(data))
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


def _read(data: str) -> Source:
    if data == "fashion-mnist" and (files := idx_files(DEBIAN_FASHION)):
        return read_idx(files)
    if data in DATA_NAMES:
        return download(data)
    path = Path(data)
    if not data or not path.exists():
        if data.startswith("custom-"):
            raise TracekitError(f"{data} stands for data from a file or folder. Say where it is with --data PATH.")
        raise TracekitError(
            f"There is no data set, file or folder {data!r}. --data takes {', '.join(DATA_NAMES)}, "
            "an .npz file, or a folder of idx files or of pictures by class."
        )
    if not path.is_dir():
        return read_npz(path)
    if files := idx_files(path):
        return read_idx(files)
    from tracekit_torch.workload.data.images import read_images

    return read_images(path)


def _checksum(source: Source) -> int:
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
