"""A walk over an HDF5 file that nobody vouches for. It reads no values, and refuses what is unsafe to read."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import h5py
import numpy as np
from h5py import h5d, h5g, h5l, h5o, h5t

from tracekit.errors import TracekitError
from tracekit.format import limits
from tracekit.format.chunks import FILTERS, read_chunks
from tracekit.format.findings import broken, quote

# How HDF5 stores a variable-length string: its length, and where in the file's heap it is.
_REFERENCE = np.dtype([("length", "<u4"), ("heap", "<u8"), ("index", "<u4")])


@contextmanager
def reading(place: str) -> Iterator[None]:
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
class Survey:
    """What has been seen of one file so far."""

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
            with reading(place):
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
        return DataSet(member, path, self)


class DataSet:
    """A data set that is safe to read. `np.asarray` reads it."""

    def __init__(self, dataset: h5d.DatasetID, path: str, survey: Survey) -> None:
        self._dataset, self._path, self._survey = dataset, path, survey
        creation = dataset.get_create_plist()
        # Even asking a virtual data set for its shape can open other files, so this comes first.
        if creation.get_layout() == h5d.VIRTUAL:
            raise broken("storage", path, "is a virtual data set")
        if creation.get_external_count():
            raise broken("storage", path, "keeps its values in another file")
        self._filters = [creation.get_filter(index)[0] for index in range(creation.get_nfilters())]
        if not FILTERS.issuperset(self._filters) or len(set(self._filters)) < len(self._filters):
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
        size = self._rows * self._stored.itemsize
        if self._chunk_rows:
            chunks, chunk_bytes = -(-self._rows // self._chunk_rows), self._chunk_rows * self._stored.itemsize
            self._survey.chunks += chunks
            limits.require(self._path, chunk_bytes, limits.CHUNK_BYTES, "bytes in a chunk")
            self._survey.padding += chunks * chunk_bytes - size
            limits.require("the file", self._survey.padding, limits.CHUNK_BYTES, "unused bytes in chunks or more")
            limits.require("the file", self._survey.chunks, limits.CHUNKS, "chunks or more")
            written = self._dataset.get_num_chunks() >= chunks
        else:
            written = self._dataset.get_storage_size() >= size
        if not written:
            raise broken("written", self._path, "has values that were never written")
        if self._dataset.get_storage_size() > self._survey.size:
            raise ValueError("it is larger than the file")

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        if not self._rows:
            return np.empty(0, self.dtype)
        with reading(self._path):
            if self.dtype.kind == "O":
                self._require_short_strings()
            elif self._chunk_rows:
                values = self._read_chunks()
                return values.view(np.uint8) != 0 if self.dtype.kind == "b" else values
            return np.asarray(h5py.Dataset(self._dataset)[...], self.dtype).reshape(-1)

    def _read_chunks(self) -> np.ndarray:
        data = read_chunks(self._dataset, self._filters, self._rows, self._chunk_rows, self._stored.itemsize)
        return data.reshape(-1).view(self._stored)

    def _require_short_strings(self) -> None:
        """Many rows can point at one long string, so the file's size says nothing about theirs."""
        if self._chunk_rows:
            references = self._read_chunks()
        elif (offset := self._dataset.get_offset()) is not None:
            self._survey.file.seek(offset)
            references = np.frombuffer(self._survey.file.read(self._rows * _REFERENCE.itemsize), _REFERENCE)
        else:
            raise broken("storage", self._path, "keeps variable-length strings in the compact layout")
        limits.require(self._path, int(references["length"].max()), limits.TEXT_BYTES, "bytes in a string")
        self._survey.text_bytes += int(references["length"].sum())
        if self._survey.text_bytes > self._survey.size:
            raise ValueError("its strings are longer than the file")
