"""The HDF5 file around a trace's layout: its attributes, and the settings that make damage detectable."""

import io
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO

import h5py
import numpy as np

from tracekit.format import limits
from tracekit.format.findings import broken
from tracekit.format.guards import Survey, reading
from tracekit.format.heaps import HeapGuard
from tracekit.format.packing import Tree
from tracekit.format.trace import Trace
from tracekit.format.unpacking import unpack
from tracekit.format.versions import is_later

FORMAT = "tracekit"
_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SUPERBLOCK_BYTES = 96
_CHUNK_BYTES = 1 << 18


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
        is_later(version)  # Another major version may be laid out in ways that the survey would refuse.
        tree = Survey(file, file.seek(0, os.SEEK_END)).group(root["/"].id)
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
    guard = HeapGuard(file)
    with reading("the file"), h5py.File(guard, "r") as root:
        yield root, _attributes(root, guard)


def _attributes(root: h5py.File, guard: HeapGuard) -> dict[str, str]:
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
