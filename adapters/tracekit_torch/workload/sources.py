"""Reading what `--data` names: an `.npz` file, a folder of idx files or of pictures, or a download."""

import gzip
import hashlib
import io
import logging
import math
import os
import re
import socket
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tracekit.errors import TracekitError
from tracekit.files import write_atomically
from tracekit_torch.workload.jobs import DATA_NAMES
from tracekit_torch.workload.samples import MNIST_SHAPE, SIDE, Array, for_cnn

DEBIAN_FASHION = Path("/usr/share/datasets/fashion-mnist")
_NPZ_ADVICE = "Save it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
_IDX_NAME = re.compile(r"(?:[^.].*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_IDX_PARTS = [("train", "images"), ("train", "labels"), ("test", "images"), ("test", "labels")]
_PICTURE_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_TRAIN_FOLDERS = ("train", "training")
_TEST_FOLDERS = ("test", "testing", "val", "valid", "validation")
_TORCHVISION_NAMES = {"cifar10": "CIFAR10", "cifar100": "CIFAR100", "fashion-mnist": "FashionMNIST", "mnist": "MNIST"}
_PATIENCE_SECONDS = 10
Listing = list[tuple[str, Path]]
"""Pictures, each with its class."""


class RawData(NamedTuple):
    """Samples and labels as a file holds them, under the names of an `.npz` file's arrays."""

    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array

    @classmethod
    def held_out(cls, samples: Array, labels: Array) -> "RawData":
        """Data that has no test split, with every fifth sample of each class held out as one."""
        order = np.argsort(labels, kind="stable")
        test = np.zeros(len(labels), bool)
        test[order] = (np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])) % 5 == 4
        return cls(samples[~test], labels[~test], samples[test], labels[test])


def read_source(data: str) -> RawData:
    """The samples and labels of a named data set, a file or a folder."""
    if data == "fashion-mnist" and (files := _idx_files(DEBIAN_FASHION)):
        return RawData(*map(_read_idx, files))
    if data in DATA_NAMES:
        return _cached(data, "", lambda: _download(data))
    path = Path(data)
    if not data or not path.exists():
        if data.startswith("custom-"):
            raise TracekitError(f"{data} stands for data from a file or folder. Say where it is with --data PATH.")
        raise TracekitError(
            f"There is no data set, file or folder {data!r}. --data takes {', '.join(DATA_NAMES)}, "
            "an .npz file, or a folder of idx files or of pictures by class."
        )
    if not path.is_dir():
        return _read_npz(path)
    if files := _idx_files(path):
        return RawData(*map(_read_idx, files))
    return _read_pictures(path)


def _read_npz(path: Path) -> RawData:
    """The four arrays of an `.npz` file. Nothing in it is ever unpickled."""
    try:
        with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
            names = {name.lower(): name for name in file.files}
            if missing := [name for name in RawData._fields if name not in names]:
                held = ", ".join(file.files[:8]) or "nothing"
                raise TracekitError(f"{path} has no {', '.join(missing)} (it holds {held}). {_NPZ_ADVICE}")
            return RawData(*(np.asarray(file[names[name]]) for name in RawData._fields))
    except (OSError, EOFError, ValueError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise TracekitError(
                f"{path} holds Python objects, which are not safe to load. "
                "Save arrays of numbers or strings, such as labels.astype(str)."
            ) from error
        raise TracekitError(f"Cannot read {path} as an .npz file: {error}. {_NPZ_ADVICE}") from error


def _idx_files(folder: Path) -> list[Path]:
    """The four files in the order of `RawData`, or none if the folder holds no idx file."""
    found: dict[tuple[str, str], dict[str, Path]] = {}
    # `raw` is where torchvision keeps them. A file sorts before its own .gz, and is quicker to read.
    for path in sorted([*folder.glob("*"), *folder.glob("raw/*")]):
        match = _IDX_NAME.fullmatch(path.name)
        if match and path.is_file():
            part = match[1].lower().replace("t10k", "test"), match[2].lower()
            found.setdefault(part, {}).setdefault(path.name.removesuffix(match[3] or "").replace(".", "-"), path)
    if not found:
        return []
    for part in _IDX_PARTS:
        if part not in found:
            raise TracekitError(
                f"{folder} has no idx file of {' '.join(part)}. It needs train-images-idx3-ubyte, "
                "train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte, with or without .gz."
            )
        if len(found[part]) > 1:
            raise TracekitError(f"{folder} holds several data sets ({', '.join(found[part])}). Give each a folder.")
    return [path for part in _IDX_PARTS for path in found[part].values()]


def _read_idx(path: Path) -> Array:
    try:
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an idx file of bytes does")
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"it should hold {math.prod(shape):,} values and has {len(values):,}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise TracekitError(f"Cannot read {path}: {error}. Fetch the file again.") from error
    return values.reshape(shape)


def _read_pictures(folder: Path) -> RawData:
    """The pictures in a sub-folder for each class, directly in `folder` or under `train` and `test`."""
    train, test = _split_listing(folder, _TRAIN_FOLDERS), _split_listing(folder, _TEST_FOLDERS)
    if not train:
        train, test = _listing(folder), []
    if len({name for name, _ in train}) < 2:
        raise TracekitError(
            f"{folder} holds neither idx files nor pictures of two or more classes. "
            "Lay pictures out as FOLDER/CLASS/1.png, or as FOLDER/train/CLASS/1.png and FOLDER/test/CLASS/1.png."
        )

    def decode() -> RawData:
        pictures = [_decoded(path) for _, path in train + test]
        if len({picture.shape for picture in pictures}) > 1:
            pictures = [for_cnn(picture) for picture in pictures]
        x, y, cut = np.concatenate(pictures), np.array([name for name, _ in train + test]), len(train)
        return RawData(x[:cut], y[:cut], x[cut:], y[cut:]) if test else RawData.held_out(x, y)

    statuses = {path: path.stat() for _, path in train + test}
    stamps = [(str(path), status.st_size, status.st_ctime_ns) for path, status in statuses.items()]
    return _cached(str(folder), repr(stamps), decode)


def _split_listing(folder: Path, names: tuple[str, ...]) -> Listing:
    """The pictures in the first of these sub-folders that has classes. One with bare pictures is itself a class."""
    inside = {path.name.lower(): path for path in _folders(folder)}
    listings = (_listing(inside[name]) for name in names if name in inside)
    return next(filter(None, listings), [])


def _listing(folder: Path) -> Listing:
    listing = []
    for top in _folders(folder):
        for parent, folders, files in os.walk(top, onerror=_fail):
            folders[:] = sorted(filter(_visible, folders))
            pictures = sorted(name for name in files if _visible(name) and name.lower().endswith(_PICTURE_SUFFIXES))
            listing += [(top.name, Path(parent, name)) for name in pictures]
    return listing


def _fail(error: OSError) -> None:
    raise error


def _folders(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _visible(path.name) and path.is_dir())


def _visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _decoded(path: Path) -> Array:
    """One picture, already as small as the larger model needs it."""
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as file:
            file.draft(None, (4 * SIDE, 4 * SIDE))  # A large JPEG decodes many times faster at a fraction of its size.
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits to white.
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            picture = np.asarray(image.convert("RGB")).transpose(2, 0, 1)[None]
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise TracekitError(f"Cannot read the picture {path}: {error}. Replace it or remove it.") from error
    if (picture == picture[:, :1]).all():
        picture = picture[:, :1].copy()
    return picture if picture.shape[1:] == MNIST_SHAPE else for_cnn(picture)


def _download(name: str) -> RawData:
    from torchvision import datasets

    folder = cache_folder() / "downloads"
    logging.getLogger("tracekit").info("Fetching %s into %s. This happens once.", name, folder)
    try:
        with _socket_timeout(), redirect_stdout(sys.stderr):
            train, test = (
                getattr(datasets, _TORCHVISION_NAMES[name])(folder, part, download=True) for part in (True, False)
            )
    except (OSError, RuntimeError, HTTPException) as error:
        cause = str(error).strip().rpartition("\n")[2]
        raise TracekitError(
            f"Cannot download {name}: {cause}. Pass --data PATH for a copy on disk (./{name} for a folder of that "
            "name), or --data synthetic, which needs no network."
        ) from error
    # CIFAR's class names are in alphabetical order, which is also how string labels are numbered.
    labels = [np.array(part.classes)[part.targets] if "cifar" in name else part.targets for part in (train, test)]
    return RawData(*map(np.asarray, (train.data, labels[0], test.data, labels[1])))


@contextmanager
def _socket_timeout() -> Iterator[None]:
    """Time sockets out. torchvision does not, and would wait for minutes behind a firewall that drops packets."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_PATIENCE_SECONDS)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tracekit"


def _cached(name: str, version: str, decode: Callable[[], RawData]) -> RawData:
    """What `decode` gives, from the cache if it has this `version` of `name`. Only the latest version is kept.

    Every worker, and every message to a SuperNode, loads the data again.
    """
    stem, tag = (hashlib.blake2b(os.fsencode(text), digest_size=8).hexdigest() for text in (name, version))
    path = cache_folder() / "decoded" / f"{stem}-{tag}.npz"
    with suppress(TracekitError):
        return _read_npz(path)
    source = decode()
    content = io.BytesIO()
    np.savez(content, **source._asdict())
    with suppress(OSError):  # Without a cache that can be written, loading is only slower.
        path.parent.mkdir(0o700, parents=True, exist_ok=True)  # These are copies of what may be private pictures.
        for stale in path.parent.glob(f"{stem}-*.npz"):
            stale.unlink()
        write_atomically(path, content.getbuffer())
    return source
