"""From plain Python values to columns. The values are trusted to have the schema's types."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
from pydantic import BaseModel

from tracekit.columns import Choice, Column, Ints, Lists, Maps, Numbers, Table, Text, expect
from tracekit.shapes import Shape, shape_of

DTYPES = {"flag": np.bool_, "integer": np.int64, "number": np.float64}
_KINDS = {bool: "flag", int: "integer", float: "number", str: "text", list: "list"}


def encode(shape: Shape, values: Sequence[Any]) -> Column:
    """The column that holds `values`. Records are dicts, whose missing fields take their defaults."""
    known = None
    if shape.nullable:
        known = np.array([value is not None for value in values], bool)
        if not known.any():
            return blank(shape, len(values))
        known = None if known.all() else known
    if shape.kind in DTYPES:
        filled = values if known is None else [0 if value is None else value for value in values]
        return Numbers(np.array(filled, DTYPES[shape.kind]), known=known)
    if shape.kind == "text":
        return Text.of(values if known is None else [value or "" for value in values], known)
    if shape.kind == "table":
        present = set(chain.from_iterable(values))
        columns = {
            name: encode(member, [row.get(name, member.default) for row in values])
            for name, member in shape.members.items()
            if name in present
        }
        return complete(shape, len(values), columns)
    if shape.kind == "choice":
        kinds = [kind if (kind := _KINDS.get(type(value))) in shape.members else "number" for value in values]
        columns = {
            name: encode(member, [value if kind == name else None for value, kind in zip(values, kinds, strict=True)])
            for name, member in shape.members.items()
        }
        return Choice(len(values), columns, known=known)
    rows = [value or {} for value in values]
    offsets, entries = offsets_of([len(row) for row in rows]), list(chain.from_iterable(rows))
    if shape.kind == "list":
        return Lists(offsets, encode(shape.members["items"], entries), known=known)
    mapped = list(chain.from_iterable(row.values() for row in rows))
    return Maps(offsets, Text.of(entries), encode(shape.members["values"], mapped), known=known)


def offsets_of(lengths: Sequence[int] | Ints) -> Ints:
    """Where each row of a ragged column starts, and where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def blank(shape: Shape, length: int) -> Column:
    """A column of `length` default values, which takes no memory."""

    def constant(value: Any, dtype: Any, size: int = length) -> Any:
        return np.broadcast_to(np.array(value, dtype), size)

    known = constant(False, bool) if shape.nullable else None
    if shape.kind in DTYPES:
        return Numbers(constant(0, DTYPES[shape.kind]), known=known)
    if shape.kind == "text":
        return Text(constant(0, np.int32), [shape.default or ""], known=known)
    if shape.kind == "table":
        return complete(shape, length, {})
    if shape.kind == "choice":
        return Choice(length, complete(shape, length, {}).columns, known=known)
    offsets = constant(0, np.int64, length + 1)
    if shape.kind == "list":
        return Lists(offsets, blank(shape.members["items"], 0), known=known)
    return Maps(offsets, Text.of([]), blank(shape.members["values"], 0), known=known)


def complete(shape: Shape, length: int, columns: Mapping[str, Column]) -> Table:
    """A table of `columns`, with defaults for the fields that they leave out. Columns of a later version are kept."""
    fields = {
        name: columns[name] if name in columns else blank(member, length) for name, member in shape.members.items()
    }
    return Table(length, {**fields, **columns})


def table_of(model: type[BaseModel], rows: Sequence[BaseModel | Mapping[str, Any]]) -> Table:
    """The table of `rows`, which are instances of `model` or dicts that are checked against it."""
    return expect(encode(shape_of(model), [model.model_validate(row).model_dump() for row in rows]), Table)
