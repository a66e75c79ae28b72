"""A folder of pictures with one sub-folder for each class, directly or under `train` and `test`."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from tracekit.errors import TracekitError
from tracekit_torch.workload.data.cache import cached
from tracekit_torch.workload.data.pictures import MNIST_SHAPE, SIDE, for_cnn
from tracekit_torch.workload.data.splits import Source
from tracekit_torch.workload.jobs import Array

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_TRAIN = ("train", "training")
_TEST = ("test", "testing", "val", "valid", "validation")

Listing = list[tuple[str, Path]]
"""Pictures, each with its class."""


def read_images(folder: Path) -> Source:
    train, test = _split_listing(folder, _TRAIN), _split_listing(folder, _TEST)
    train, test = (train, test) if train else (_listing(folder), [])
    if len({name for name, _ in train}) < 2:
        raise TracekitError(
            f"{folder} holds neither idx files nor pictures of two or more classes. "
            "Lay pictures out as FOLDER/CLASS/1.png, or as FOLDER/train/CLASS/1.png and FOLDER/test/CLASS/1.png."
        )

    def decode() -> Source:
        pictures = [_decoded(path) for _, path in train + test]
        if len({picture.shape for picture in pictures}) > 1:
            pictures = [for_cnn(picture) for picture in pictures]
        x, y, cut = np.concatenate(pictures), np.array([name for name, _ in train + test]), len(train)
        return Source(x[:cut], y[:cut], x[cut:], y[cut:]) if test else Source.held_out(x, y)

    stamps = [(str(path), (status := path.stat()).st_size, status.st_ctime_ns) for _, path in train + test]
    return cached(str(folder), repr(stamps), decode)


def _split_listing(folder: Path, names: tuple[str, ...]) -> Listing:
    """A folder named `train` that holds pictures and no classes is itself a class."""
    inside = {path.name.lower(): path for path in _folders(folder)}
    return next((listing for name in names if name in inside and (listing := _listing(inside[name]))), [])


def _listing(folder: Path) -> Listing:
    listing = []
    for top in _folders(folder):
        for parent, folders, files in os.walk(top, onerror=_fail):
            folders[:] = sorted(filter(_visible, folders))
            pictures = sorted(name for name in files if _visible(name) and name.lower().endswith(_SUFFIXES))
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
