"""The HDF5 file around a trace's layout.

It is written so that any damage can be detected. It is read as a file from a stranger: whatever could make the library
open other files, use up the memory or loop for ever is refused before any value is read.
"""

import io
import os
import re
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5t, h5z

from tracekit.errors import TracekitError
from tracekit.format import limits
from tracekit.format.findings import broken, quote
from tracekit.format.layout import Tree, unpack
from tracekit.format.trace import Trace, is_later

FORMAT = "tracekit"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 96
_CHUNK_BYTES = 1 << 18
_FILTERS = {h5z.FILTER_SHUFFLE, h5z.FILTER_DEFLATE, h5z.FILTER_FLETCHER32}
# How HDF5 stores a variable-length string: its length, and where in the file's heap it is.
_REFERENCE = np.dtype([("length", "<u4"), ("heap", "<u8"), ("index", "<u4")])
_HEAP_SIGNATURE = b"GCOL\x01"
_HEAP_HEADER = struct.Struct("<H6xQ")


def image(tree: Tree, version: str, attributes: Mapping[str, str] | None = None) -> memoryview:
    """The bytes of the file. They are built in memory because h5py can crash when a disk fills up."""
    buffer = io.BytesIO()
    # From 1.10 on all of a file's own structure has checksums, and nothing later opens in h5dump 1.10.
    with h5py.File(buffer, "w", libver=("v110", "v110")) as file:
        for name, value in {"format": FORMAT, "format_version": version, **(attributes or {})}.items():
            file.attrs[name] = np.bytes_(value)
        _write_group(file, tree)
    return buffer.getbuffer()


def _write_group(group: h5py.Group, tree: Tree) -> None:
    for name, node in tree.items():
        if isinstance(node, dict):
            _write_group(group.create_group(name), node)
            continue
        # Variable-length strings would go to a heap that no checksum covers.
        data = node.view(h5py.string_dtype("utf-8", node.itemsize)) if node.dtype.kind == "S" else node
        chunks = (min(len(data), _CHUNK_BYTES // data.itemsize),)
        filters = {"chunks": chunks, "shuffle": True, "compression": 1, "fletcher32": True} if len(data) else {}
        group.create_dataset(name, data=data, **filters)


def read_trace(file: BinaryIO) -> tuple[Trace, dict[str, str]]:
    """The trace in an open file, with its structure checked, and the file's attributes."""
    with _opened(file) as (root, attributes):
        if attributes.get("format") != FORMAT:
            raise broken("identity", "the file", "is HDF5, but not a trace")
        version = attributes.get("format_version", "")
        is_later(version)  # Another major version may be laid out in ways that the inventory would refuse.
        tree = _Inventory(file, file.seek(0, os.SEEK_END)).group(root["/"].id)
        return unpack(tree, version), attributes


def read_attributes(file: BinaryIO) -> dict[str, str]:
    with _opened(file) as (_, attributes):
        return attributes


@contextmanager
def _opened(file: BinaryIO) -> Iterator[tuple[h5py.File, dict[str, str]]]:
    start = file.read(_SUPERBLOCK_BYTES)
    if not start:
        raise broken("hdf5", "the file", "is empty")
    if len(start) < _SUPERBLOCK_BYTES and _SIGNATURE.startswith(start[: len(_SIGNATURE)]):
        raise broken("intact", "the file", "is cut short")
    if not start.startswith(_SIGNATURE):
        kind = "looks like JSON" if start.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] == b"{" else "is some other kind of file"
        raise broken("hdf5", "the file", f"{kind}, not an HDF5 trace")
    # Through a Python file object HDF5 takes no lock, so a reader can never be in a writer's way.
    guard = _HeapGuard(file)
    with _reading("the file"), h5py.File(guard, "r") as root:
        yield root, _attributes(root, guard)


def _attributes(root: h5py.File, guard: "_HeapGuard") -> dict[str, str]:
    found = {}
    for name in ("format", "format_version", "journal", "journal_offset"):
        if name not in root.attrs:
            continue
        attribute = root.attrs.get_id(name)
        stored = attribute.get_type()
        if isinstance(stored, h5py.h5t.TypeStringID) and attribute.shape in ((), (1,)):
            length = guard.claimed_length(name) if stored.is_variable_str() else stored.get_size()
            limits.require(f"the attribute {name}", length, limits.TEXT_BYTES, "bytes")
            value: Any = np.asarray(root.attrs[name]).item()
            found[name] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return found


@contextmanager
def _reading(place: str) -> Iterator[None]:
    """Report any failure in the block as damage. h5py turns HDF5's errors into a dozen kinds of exception."""
    try:
        yield
    except (TracekitError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).strip("'\"").split())
        problem = "is cut short" if "truncated file" in reason else f"is damaged ({reason[:200]})"
        raise broken("intact", place, problem) from None


@dataclass
class _Inventory:
    """A walk over a file's groups, which reads no values and counts what it meets against the limits."""

    file: BinaryIO
    size: int
    objects: int = 0
    chunks: int = 0
    padding: int = 0
    text_bytes: int = 0
    seen: set[Any] = field(default_factory=set)

    def group(self, group: h5g.GroupID, path: str = "", depth: int = 1) -> dict[str, Any]:
        """A group's members, as dicts and as data sets that are yet to be read."""
        self.objects += group.get_num_objs()
        limits.require("the file", self.objects, limits.OBJECTS, "groups and data sets or more")
        names: list[bytes] = []
        group.links.iterate(names.append)
        members = {}
        for link in names:
            name = link.decode(errors="replace")
            place = f"{path}/{name if name.isprintable() and len(name) < 256 else quote(name)}"
            limits.require(place, depth, limits.DEPTH, "levels")
            with _reading(place):
                members[name] = self._member(group, link, place, depth)
        return members

    def _member(self, group: h5g.GroupID, name: bytes, path: str, depth: int) -> Any:
        link = group.links.get_info(name)
        if link.type != h5l.TYPE_HARD:
            raise broken("links", path, "is a soft link" if link.type == h5l.TYPE_SOFT else "is an external link")
        if link.u in self.seen:
            raise broken("links", path, "is a second link to one object")
        self.seen.add(link.u)
        member = h5o.open(group, name)
        if isinstance(member, h5g.GroupID):
            return self.group(member, path, depth + 1)
        if not isinstance(member, h5d.DatasetID):
            raise broken("layout", path, "is neither a group nor a data set")
        return _DataSet(member, path, self)


class _DataSet:
    """A data set that is safe to read. `np.asarray` reads it."""

    def __init__(self, dataset: h5d.DatasetID, path: str, inventory: _Inventory) -> None:
        self._dataset, self._path, self._inventory = dataset, path, inventory
        creation = dataset.get_create_plist()
        # Even asking a virtual data set for its shape can open other files, so this comes first.
        if creation.get_layout() == h5d.VIRTUAL:
            raise broken("storage", path, "is a virtual data set")
        if creation.get_external_count():
            raise broken("storage", path, "keeps its values in another file")
        self._filters = [creation.get_filter(index)[0] for index in range(creation.get_nfilters())]
        if not _FILTERS.issuperset(self._filters) or len(set(self._filters)) < len(self._filters):
            raise broken("filters", path, f"uses the filters {self._filters}")
        if dataset.shape is None or len(dataset.shape) > 1:
            raise broken("layout", path, f"has the shape {dataset.shape}, but must have one dimension")
        self._rows = dataset.shape[0] if dataset.shape else 1
        limits.require(path, self._rows, limits.ENTRIES, "values")
        self.dtype = self._plain_dtype()
        self._stored = _REFERENCE if self.dtype.kind == "O" else self.dtype
        self._chunk_rows = creation.get_chunk()[0] if creation.get_layout() == h5d.CHUNKED else 0
        if self._rows:
            self._require_written()

    def __len__(self) -> int:
        return self._rows

    def _plain_dtype(self) -> np.dtype:
        stored = self._dataset.get_type()
        if isinstance(stored, h5t.TypeStringID) and stored.get_strpad() != h5t.STR_SPACEPAD:
            limits.require(self._path, stored.get_size(), limits.TEXT_BYTES, "bytes for each string")
            return stored.dtype
        if isinstance(stored, h5t.TypeIntegerID | h5t.TypeFloatID | h5t.TypeEnumID):
            dtype = stored.dtype
            if not h5py.check_enum_dtype(dtype) and stored == h5t.py_create(dtype, logical=True):
                return dtype
        raise broken("type", self._path, "holds neither flags, nor plain numbers, nor NUL-padded text")

    def _require_written(self) -> None:
        """Refuse a data set that claims more values than the file stores."""
        size = self._rows * self._stored.itemsize
        if self._chunk_rows:
            chunks, chunk_bytes = -(-self._rows // self._chunk_rows), self._chunk_rows * self._stored.itemsize
            self._inventory.chunks += chunks
            limits.require(self._path, chunk_bytes, limits.CHUNK_BYTES, "bytes in a chunk")
            self._inventory.padding += chunks * chunk_bytes - size
            limits.require("the file", self._inventory.padding, limits.CHUNK_BYTES, "unused bytes in chunks or more")
            limits.require("the file", self._inventory.chunks, limits.CHUNKS, "chunks or more")
            written = self._dataset.get_num_chunks() >= chunks
        else:
            written = self._dataset.get_storage_size() >= size
        if not written:
            raise broken("written", self._path, "has values that were never written")
        if self._dataset.get_storage_size() > self._inventory.size:
            raise ValueError("it is larger than the file")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if not self._rows:
            return np.empty(0, self.dtype)
        with _reading(self._path):
            if self.dtype.kind == "O":
                self._require_short_strings()
            elif self._chunk_rows:
                values = self._read_chunks()
                return values.view(np.uint8) != 0 if self.dtype.kind == "b" else values
            return np.asarray(h5py.Dataset(self._dataset)[...], self.dtype).reshape(-1)

    def _read_chunks(self) -> np.ndarray:
        """The stored values, with the filters undone here.

        HDF5 would inflate a chunk to whatever size the stream has, and trust it to have the size that the header gave.
        """
        width = self._stored.itemsize
        size = self._chunk_rows * width
        values = np.empty(self._rows * width, np.uint8)
        for start in range(0, len(values), size):
            skipped, data = self._dataset.read_direct_chunk((start // width,))
            for position, code in reversed(list(enumerate(self._filters))):
                if skipped >> position & 1:
                    continue
                if code == h5z.FILTER_FLETCHER32:
                    data = _verified(data)
                elif code == h5z.FILTER_DEFLATE:
                    data = _inflated(data, size + 4)
                else:
                    data = _unshuffled(data, width)
            if len(data) != size:
                raise ValueError("a chunk has the wrong size")
            values[start : start + size] = np.frombuffer(data, np.uint8)[: len(values) - start]
        return values.view(self._stored)

    def _require_short_strings(self) -> None:
        """Refuse long strings before they are read. Many rows can point at one, so a small file can hold many."""
        if self._chunk_rows:
            references = self._read_chunks()
        elif self._dataset.get_offset() is not None:
            self._inventory.file.seek(self._dataset.get_offset())
            references = np.frombuffer(self._inventory.file.read(self._rows * _REFERENCE.itemsize), _REFERENCE)
        else:
            raise broken("storage", self._path, "keeps variable-length strings in the compact layout")
        limits.require(self._path, int(references["length"].max()), limits.TEXT_BYTES, "bytes in a string")
        self._inventory.text_bytes += int(references["length"].sum())
        if self._inventory.text_bytes > self._inventory.size:
            raise ValueError("its strings are longer than the file")


def _verified(data: bytes) -> bytes:
    """A chunk without its Fletcher-32 checksum, which must match."""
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


class _HeapGuard(io.RawIOBase):
    """A file that checks each heap of variable-length strings as HDF5 reads it.

    Plain h5py writes such heaps. They have no checksum, and one damaged size sends HDF5 into an endless loop.
    """

    def __init__(self, file: Any) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._spans: list[tuple[int, int]] = []

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, count = self._file.tell(), self._file.readinto(buffer)
        self._spans.append((start, count))
        if bytes(memoryview(buffer)[: len(_HEAP_SIGNATURE)]) == _HEAP_SIGNATURE:
            self._require_sound_heap(start)
            self._file.seek(start + count)
        return count

    def claimed_length(self, name: str) -> int:
        """The length that an open variable-length attribute claims, which HDF5 allocates before it looks at the heap.

        The library has no call for it, so it is taken from the attribute's message among the bytes read so far.
        """
        message = re.compile(rb"(?:(\x01).|\x02.|\x03.)(..)(..)(..).?(%s)\0" % name.encode(), re.DOTALL)
        longest = 0
        for start, count in self._spans:
            self._file.seek(start)
            block = self._file.read(count + 256)
            for match in message.finditer(block):
                # The name, the type and the shape come before the value. Version 1 pads each to 8 bytes.
                sizes = [int.from_bytes(size, "little") for size in match.group(2, 3, 4)]
                value = match.start(5) + sum(size + -size % 8 if match[1] else size for size in sizes)
                if sizes[0] == len(name) + 1:
                    longest = max(longest, int.from_bytes(block[value : value + 4], "little"))
        return longest

    def _require_sound_heap(self, start: int) -> None:
        self._file.seek(start)
        size = _HEAP_HEADER.unpack(self._file.read(_HEAP_HEADER.size))[1]
        if start + size > self._size:
            raise ValueError("a heap of strings is larger than the file")
        self._file.seek(start)
        heap, position = self._file.read(size), _HEAP_HEADER.size
        while position + _HEAP_HEADER.size <= size:
            index, length = _HEAP_HEADER.unpack_from(heap, position)
            # Object 0 is the free space, whose size includes its header. The others are padded to 8 bytes.
            step = _HEAP_HEADER.size + (length + 7) // 8 * 8 if index else length
            position += step
            if step < _HEAP_HEADER.size or position > size:
                raise ValueError("a heap of strings has a wrong size")
