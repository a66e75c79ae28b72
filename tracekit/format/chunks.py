"""Undoing HDF5's three standard filters.

The library would do this too, but it inflates a chunk to whatever size the stream has, and trusts it to have the size
that the header gave. Here a chunk can neither grow past that size nor fall short of it.
"""

import zlib
from collections.abc import Sequence

import numpy as np
from h5py import h5d, h5z

FILTERS = {h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE, h5z.FILTER_FLETCHER32}


def read_chunks(dataset: h5d.DatasetID, filters: Sequence[int], rows: int, chunk_rows: int, width: int) -> np.ndarray:
    """The bytes of a chunked data set, as one row for each value."""
    values, size = np.empty((rows, width), np.uint8), chunk_rows * width
    for start in range(0, rows, chunk_rows):
        skipped, data = dataset.read_direct_chunk((start,))
        for position, code in reversed(list(enumerate(filters))):
            if skipped >> position & 1:
                continue
            if code == h5z.FILTER_FLETCHER32:
                data = _verified(data)
            else:
                data = _inflated(data, size + 4) if code == h5z.FILTER_DEFLATE else _unshuffled(data, width)
        if len(data) != size:
            raise ValueError("a chunk has the wrong size")
        values[start : start + chunk_rows] = np.frombuffer(data, np.uint8).reshape(-1, width)[: rows - start]
    return values


def _verified(data: bytes) -> bytes:
    content, stored = data[:-4], int.from_bytes(data[-4:], "little")
    sums = np.frombuffer(content + b"\0" * (len(content) % 2), ">u2").cumsum(dtype=np.uint64)
    # Reduced in blocks, since the sum of a large chunk's sums would not fit 64 bits.
    second = sum(np.add.reduceat(sums, np.arange(0, len(sums), 1 << 16)).tolist())
    if (int(sums[-1]) - (stored & 0xFFFF)) % 0xFFFF or (second - (stored >> 16)) % 0xFFFF:
        raise ValueError("a chunk fails its checksum")
    return content


def _inflated(data: bytes, most: int) -> bytes:
    stream = zlib.decompressobj()
    content = stream.decompress(data, most + 1)
    if not stream.eof:
        raise ValueError("a chunk has the wrong size")
    return content


def _unshuffled(data: bytes, width: int) -> bytes:
    if width == 1:
        return data
    rows = len(data) // width
    planes = np.frombuffer(data, np.uint8, rows * width).reshape(width, rows)
    # For a few long planes, copying each in turn is several times as fast as numpy's transpose.
    values = np.stack(list(planes), axis=1) if width <= 16 else planes.T
    return values.tobytes() + data[rows * width :]
