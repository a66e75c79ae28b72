"""From columns to the file's layout: a tree of groups (dicts) and data sets (arrays).

Nothing is stored that does not count: no all-default column, no unused name and no value behind a mask.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from tracekit.format.columns import Choice, Column, Lists, Maps, Numbers, Ragged, Table, Text, expect
from tracekit.format.encoding import DTYPES, Shape, offsets_of, shape_of
from tracekit.format.splicing import with_entries
from tracekit.format.trace import Trace
from tracekit.schema import Client, Round, Run

Tree = dict[str, Any]
TABLES = {"run": Run, "clients": Client, "rounds": Round}


def pack(trace: Trace, *, sort: bool = False) -> Tree:
    """The layout of `trace`. With `sort`, equal traces give equal trees, at the price of their mappings' order."""
    tables = zip(TABLES.items(), (trace.run_table, trace.client_table, trace.round_table), strict=True)
    tree = {name: _column(table, shape_of(model), sort) for (name, model), table in tables}
    for name, column in trace.later.items():
        # A table of rows stays laid out like `clients`. With one row it would pass for a single record.
        rows = isinstance(column, Lists) and column.mask.all() and len(column.items) > 1
        tree[name] = _column(expect(column, Lists).items if rows else column, None, sort)
    return tree


def _column(column: Column, shape: Shape | None, sort: bool) -> Any:
    node: Tree
    if isinstance(column, Numbers):
        node = {"values": _numbers(column, shape)}
    elif isinstance(column, Text):
        node = _text(column, sort)
    elif isinstance(column, Ragged):
        node = _ragged(column, shape, sort)
    elif isinstance(column, Choice):
        return _choice(column, shape, sort)
    else:
        members = shape.members if shape else {}
        fields = expect(column, Table).columns.items()
        node = {
            name: _column(field, members.get(name), sort)
            for name, field in fields
            if name not in members or not _is_default(field, members[name])
        }
    if column.known is not None and not column.known.all():
        node["known"] = np.ascontiguousarray(column.known)
    return node["values"] if node.keys() == {"values"} and not isinstance(column, Table) else node


def _is_default(column: Column, shape: Shape) -> bool:
    if shape.required:
        return False
    if shape.nullable or not len(column):
        return not column.mask.any()
    if isinstance(column, Table):
        fields = column.columns.items()
        return all(name in shape.members and _is_default(field, shape.members[name]) for name, field in fields)
    if isinstance(column, Ragged):
        return not column.offsets[-1]
    return isinstance(column, Text) and bool(column.equals(shape.default).all())


def _numbers(column: Numbers, shape: Shape | None) -> np.ndarray:
    values = column.values if column.known is None else np.where(column.known, column.values, False)
    # Narrow integers would be quicker to read, but they overflow in the arithmetic of someone who uses plain h5py.
    dtype = DTYPES[shape.kind] if shape else DTYPES["integer"] if values.dtype.kind in "iu" else values.dtype
    return values.astype(dtype, copy=False) if np.can_cast(values.dtype, dtype) else values


def _text(column: Text, sort: bool) -> Tree:
    codes = column.codes if column.known is None else column.codes[column.known]
    used = np.zeros(len(column.names), bool)
    used[codes] = True
    kept = np.flatnonzero(used).tolist()
    if sort:
        kept.sort(key=column.names.__getitem__)
    positions = np.zeros(len(column.names), np.int32)
    positions[kept] = np.arange(len(kept))
    names = np.array([column.names[code].encode(errors="surrogatepass") for code in kept], bytes)
    if len(kept) == len(column):
        return {"values": names[positions[codes]]}
    codes = np.zeros(len(column), np.int32)
    codes[column.mask] = positions[column.codes[column.mask]]
    return {"codes": codes.astype(np.min_scalar_type(len(kept))), "names": names}


def _ragged(column: Ragged, shape: Shape | None, sort: bool) -> Tree:
    if column.known is not None and np.diff(column.offsets)[~column.known].any():
        offsets = offsets_of(np.diff(column.offsets) * column.known)
        column = with_entries(column, offsets, np.flatnonzero(column.known[column.owners]))
    members = shape.members if shape else {}
    if isinstance(column, Lists):
        return {
            "offsets": column.offsets.astype(np.int64, copy=False),
            "items": _column(column.items, members.get("items"), sort),
        }
    column = expect(column, Maps)
    if sort:
        ranks = column.keys.positions_in(sorted(column.keys.names))
        order = np.argsort(column.owners * len(column.keys.names) + ranks, kind="stable")
        column = with_entries(column, column.offsets, order)
    return {
        "offsets": column.offsets.astype(np.int64, copy=False),
        "keys": _column(column.keys, None, sort),
        "values": _column(column.values, members.get("values"), sort),
    }


def _choice(column: Choice, shape: Shape | None, sort: bool) -> Any:
    options = {
        kind: option if column.known is None else replace(option, known=option.mask & column.known)
        for kind, option in column.columns.items()
    }
    used = [kind for kind, option in options.items() if option.mask.any()] or list(options)[:1]
    node = {kind: _column(options[kind], shape.members.get(kind) if shape else None, sort) for kind in used}
    return node if len(used) > 1 else node[used[0]]
