"""A folder of idx files, the format of MNIST and its relatives."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.workload.data.splits import Source
from tracekit_torch.workload.jobs import Array

_NAME = re.compile(r"(?:[^.].*[-_])?(train|t10k|test)[-_](images|labels)[-_.]idx\d[-_.]ubyte(\.gz)?", re.IGNORECASE)
_PARTS = [("train", "images"), ("train", "labels"), ("test", "images"), ("test", "labels")]


def idx_files(folder: Path) -> list[Path]:
    """The four files in the order of `Source`, or none if the folder holds no idx file."""
    found: dict[tuple[str, str], dict[str, Path]] = {}
    # `raw` is where torchvision keeps them. A file sorts before its own .gz, and is quicker to read.
    for path in sorted([*folder.glob("*"), *folder.glob("raw/*")]):
        if (match := _NAME.fullmatch(path.name)) and path.is_file():
            part = match[1].lower().replace("t10k", "test"), match[2].lower()
            found.setdefault(part, {}).setdefault(path.name.removesuffix(match[3] or "").replace(".", "-"), path)
    for part in _PARTS if found else []:
        if part not in found:
            raise TracekitError(
                f"{folder} has no idx file of {' '.join(part)}. It needs train-images-idx3-ubyte, "
                "train-labels-idx1-ubyte, t10k-images-idx3-ubyte and t10k-labels-idx1-ubyte, with or without .gz."
            )
        if len(found[part]) > 1:
            raise TracekitError(f"{folder} holds several data sets ({', '.join(found[part])}). Give each a folder.")
    return [path for part in _PARTS for path in found.get(part, {}).values()]


def read_idx(files: list[Path]) -> Source:
    return Source(*map(_read, files))


def _read(path: Path) -> Array:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if path.suffix.lower() == ".gz" else content
        if len(content) < 4 or content[:3] != b"\0\0\x08":
            raise ValueError("it does not start as an idx file of bytes does")
        shape = np.frombuffer(content, ">u4", content[3], 4).tolist()
        values = np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape))
        if len(values) != math.prod(shape):
            raise ValueError(f"it should hold {math.prod(shape):,} values and has {len(values):,}")
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise TracekitError(f"Cannot read {path}: {error}. Fetch the file again.") from error
    return values.reshape(shape)
