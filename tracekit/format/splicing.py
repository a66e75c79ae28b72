"""Joining columns and picking rows from them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from tracekit.format.columns import C, Choice, Column, Ints, Lists, Maps, Numbers, Ragged, Table, Text
from tracekit.format.encoding import Shape, blank, encode, offsets_of, shape_of_values


def take(column: C, rows: Ints) -> C:
    """The column of the given rows, in that order."""
    parts: dict[str, Any] = {"known": None if column.known is None else _pick(column.known, rows)}
    if isinstance(column, Numbers):
        parts["values"] = _pick(column.values, rows)
    elif isinstance(column, Text):
        parts["codes"] = _pick(column.codes, rows)
    elif isinstance(column, Table):
        parts.update(length=len(rows), columns={name: take(inner, rows) for name, inner in column.columns.items()})
    elif isinstance(column, Ragged):
        starts = column.offsets[rows]
        lengths = column.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        entries = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return with_entries(replace(column, **parts), offsets, entries)
    return replace(column, **parts)


def with_entries(column: C, offsets: Ints, entries: Ints) -> C:
    """A ragged column that has these offsets into a selection of its entries."""
    names = ["keys", "values"] if isinstance(column, Maps) else ["items"]
    parts: dict[str, Any] = {name: take(getattr(column, name), entries) for name in names}
    parts["offsets"] = offsets
    return replace(column, **parts)


def _pick(array: np.ndarray, rows: Ints) -> np.ndarray:
    # A blank column is one value seen many times, and should go on taking no memory.
    return np.broadcast_to(array[:1], len(rows)) if array.strides == (0,) and len(array) else array[rows]


def join(shape: Shape, columns: Sequence[Column]) -> Column:
    """The rows of all the columns, one column after the other."""
    parts: list[Any] = [column for column in columns if len(column)]
    if len(parts) < 2:
        return parts[0] if parts else columns[0]
    length, known = sum(map(len, parts)), None
    if any(part.known is not None for part in parts):
        known = np.concatenate([part.mask for part in parts])
        if not known.any():
            return blank(shape, length)
    if shape.kind == "text":
        names = Text.of(list(chain.from_iterable(part.names for part in parts)))
        starts = offsets_of([len(part.names) for part in parts])
        codes = [names.codes[start:][part.codes] for start, part in zip(starts, parts, strict=False)]
        return Text(np.concatenate(codes), names.names, known=known)
    if shape.kind in ("table", "choice"):
        fields = dict.fromkeys(chain.from_iterable(part.columns for part in parts))
        joined = {name: _join_field(shape, name, parts) for name in fields}
        return (Table if shape.kind == "table" else Choice)(length, joined, known=known)
    if shape.kind not in ("list", "map"):
        return Numbers(np.concatenate([part.values for part in parts]), known=known)
    offsets = offsets_of(np.concatenate([np.diff(part.offsets) for part in parts]))
    if shape.kind == "list":
        return Lists(offsets, join(shape.members["items"], [part.items for part in parts]), known=known)
    keys: Any = join(Shape("text"), [part.keys for part in parts])
    return Maps(offsets, keys, join(shape.members["values"], [part.values for part in parts]), known=known)


def _join_field(shape: Shape, name: str, tables: Sequence[Table]) -> Column:
    if name in shape.members:
        return join(shape.members[name], [table.columns[name] for table in tables])
    # A later version's field may look different in each part, so its shape is found again from all of its values.
    parts = (table.columns[name].read() if name in table.columns else [None] * len(table) for table in tables)
    values = list(chain.from_iterable(parts))
    return encode(shape_of_values(values), values)
