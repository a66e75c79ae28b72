"""A trace's layout in a file: a tree of groups (dicts) and data sets (arrays), as in spec/layout.md.

`pack` makes the tree from columns. It stores no all-default column, no unused name and no value behind a mask.
`unpack` goes back and checks the structure. It reads no data set before its length is found right.
"""

import hashlib
import re
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracekit.format import limits
from tracekit.format.columns import (
    Choice,
    Column,
    Ints,
    Lists,
    Maps,
    Mask,
    Numbers,
    Ragged,
    Table,
    Text,
    expect,
    offsets_of,
    with_entries,
)
from tracekit.format.encoding import DTYPES, KIND_NAMES, Kind, Shape, blank, complete, shape_of
from tracekit.format.findings import BrokenRules, Finding, broken, not_a_field
from tracekit.format.trace import Trace, is_later
from tracekit.schema import Client, Round, Run

Tree = dict[str, Any]
_TABLES = {"run": Run, "clients": Client, "rounds": Round}
_OPTIONS = {"flag", "integer", "number", "text", "list", "map"}
_RESERVED = _OPTIONS | {"known", "values", "codes", "names", "offsets", "items", "keys"}
_GROUPS: dict[frozenset[str], Kind] = {
    frozenset({"codes", "names"}): "text",
    frozenset({"offsets", "items"}): "list",
    frozenset({"offsets", "keys", "values"}): "map",
}
_DTYPE_KINDS: dict[str, Kind] = {"b": "flag", "i": "integer", "u": "integer", "f": "number", "S": "text", "O": "text"}


def pack(trace: Trace, *, sort: bool = False) -> Tree:
    """The layout of `trace`. With `sort`, equal traces give equal trees, at the price of their mappings' order."""
    tables = zip(_TABLES.items(), (trace.run_table, trace.client_table, trace.round_table), strict=True)
    tree = {name: _packed(table, shape_of(model), sort) for (name, model), table in tables}
    for name, column in trace.later.items():
        # A table of rows stays laid out like `clients`. With one row it would pass for a single record.
        rows = isinstance(column, Lists) and column.mask.all() and len(column.items) > 1
        tree[name] = _packed(expect(column, Lists).items if rows else column, None, sort)
    return tree


def _packed(column: Column, shape: Shape | None, sort: bool) -> Any:
    node: Tree
    if isinstance(column, Numbers):
        node = {"values": _packed_numbers(column, shape)}
    elif isinstance(column, Text):
        node = _packed_text(column, sort)
    elif isinstance(column, Ragged):
        node = _packed_ragged(column, shape, sort)
    elif isinstance(column, Choice):
        return _packed_choice(column, shape, sort)
    else:
        members = shape.members if shape else {}
        fields = expect(column, Table).columns.items()
        node = {
            name: _packed(field, members.get(name), sort)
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


def _packed_numbers(column: Numbers, shape: Shape | None) -> np.ndarray:
    values = column.values if column.known is None else np.where(column.known, column.values, False)
    # Narrow integers would be quicker to read, but they overflow in the arithmetic of someone who uses plain h5py.
    dtype: Any = values.dtype
    if shape:
        dtype = DTYPES[shape.kind]
    elif dtype.kind in "iu":
        dtype = np.int64
    return values.astype(dtype, copy=False) if np.can_cast(values.dtype, dtype) else values


def _packed_text(column: Text, sort: bool) -> Tree:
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


def _packed_ragged(column: Ragged, shape: Shape | None, sort: bool) -> Tree:
    if column.known is not None and np.diff(column.offsets)[~column.known].any():
        offsets = offsets_of(np.diff(column.offsets) * column.known)
        column = with_entries(column, offsets, np.flatnonzero(column.known[column.owners]))
    members = shape.members if shape else {}
    offsets = column.offsets.astype(np.int64, copy=False)
    if isinstance(column, Lists):
        return {"offsets": offsets, "items": _packed(column.items, members.get("items"), sort)}
    column = expect(column, Maps)
    if sort:
        ranks = column.keys.positions_in(sorted(column.keys.names))
        order = np.argsort(column.owners * len(column.keys.names) + ranks, kind="stable")
        column = with_entries(column, column.offsets, order)
    keys = _packed(column.keys, None, sort)
    return {"offsets": offsets, "keys": keys, "values": _packed(column.values, members.get("values"), sort)}


def _packed_choice(column: Choice, shape: Shape | None, sort: bool) -> Any:
    options = {
        kind: option if column.known is None else replace(option, known=option.mask & column.known)
        for kind, option in column.columns.items()
    }
    used = [kind for kind, option in options.items() if option.mask.any()] or list(options)[:1]
    node = {kind: _packed(options[kind], shape.members.get(kind) if shape else None, sort) for kind in used}
    return node if len(used) > 1 else node[used[0]]


def fingerprint(trace: Trace) -> str:
    """16 hex digits that are the same for equal traces, however each was stored."""
    digest = hashlib.sha256(trace.format_version.encode())
    _feed(digest, "", pack(trace, sort=True))
    return digest.hexdigest()[:16]


def _feed(digest: Any, path: str, node: Any) -> None:
    if isinstance(node, dict):
        for name in sorted(node):
            _feed(digest, f"{path}/{name}", node[name])
        return
    if node.dtype.kind == "f":
        node = np.where(np.isnan(node), np.nan, node)  # NaN has many bit patterns.
    node = np.ascontiguousarray(node, node.dtype.newbyteorder("<"))
    digest.update(f"\0{path} {node.dtype.str} {len(node)}\0".encode())
    digest.update(node)


def unpack(tree: Tree, version: str) -> Trace:
    """The trace that `tree` lays out. The error lists every column that is wrong."""
    unpacker = _Unpacker(is_later(version))
    _require_size(tree)
    if "clients" not in tree:
        raise broken("required", "/clients", "is missing")
    shape = Shape("table", {name: shape_of(model) for name, model in _TABLES.items()})
    columns = {}
    for name, node in (Tree(run={}, rounds={}) | tree).items():
        rows = _rows_of(node)
        if name == "run":
            rows = 1
        elif rows is None:
            rows = 0 if name in _TABLES else 1
        column = unpacker.member(shape, name, node, "", rows)
        if column is not None:
            columns[name] = column if name in _TABLES or rows == 1 else Lists(np.array([0, rows]), column)
    if unpacker.findings:
        raise BrokenRules(unpacker.findings)
    run, clients, rounds = (expect(columns.pop(name), Table) for name in _TABLES)
    return Trace(clients, rounds, run, version, columns)


@dataclass
class _Unpacker:
    """Reads columns and collects what is wrong with them. `later` allows fields that the schema lacks."""

    later: bool
    findings: list[Finding] = field(default_factory=list)

    def member(self, table: Shape | None, name: str, node: Any, parent: str, rows: int) -> Column | None:
        """One field of a table, or `None` once what is wrong with it has been noted."""
        shape, path = table.members.get(name) if table else None, f"{parent}/{name}"
        try:
            if table and not shape and not self.later:
                raise broken("known-fields", path, not_a_field(name, table.members))
            if name in _RESERVED or not re.fullmatch(r"\w[\w.-]{0,254}", name, re.ASCII):
                raise broken("field-names", path, "cannot be the name of a field")
            return self.column(shape, node, path, rows)
        except BrokenRules as error:
            self.findings += error.findings
            return None

    def column(self, shape: Shape | None, node: Any, path: str, rows: int) -> Column:
        """`shape` is `None` inside a later version's field, where the layout alone tells what is stored."""
        limits.require(path, rows, limits.TABLE_ROWS.get(path, limits.ENTRIES), "rows")
        found = _kind_of(node, path)
        kind = shape.kind if shape else found
        if kind == "choice":
            return self._choice(shape, node, found, path, rows)
        if found != kind and not {found, kind} <= {*DTYPES, "text"}:
            raise broken("type", path, f"holds {KIND_NAMES[found]}, but must hold {KIND_NAMES[kind]}")
        known = self._known(shape, node, path, rows)
        if kind == "table":
            return replace(self._table(shape, node, path, rows), known=known)
        if kind in ("list", "map"):
            return self._ragged(shape, node, path, rows, known)
        if isinstance(node, dict) and "codes" in node:
            if kind != "text":
                raise broken("type", path, f"holds text, but must hold {KIND_NAMES[kind]}")
            return _coded(node, path, rows, known)
        values, path = (node["values"], f"{path}/values") if isinstance(node, dict) else (node, path)
        if kind == "text":
            return Text.of(_read_strings(values, path, rows), known)
        return Numbers(_read_numbers(values, kind, path, rows, known), known=known)

    def _known(self, shape: Shape | None, node: Any, path: str, rows: int) -> Mask | None:
        if not isinstance(node, dict) or "known" not in node:
            return None
        known = _read_numbers(node["known"], "flag", f"{path}/known", rows)
        if known.all():
            return None
        if shape and not shape.nullable:
            raise broken("required", f"{path}[{known.argmin()}]", "has no value")
        return known

    def _table(self, shape: Shape | None, node: Tree, path: str, rows: int) -> Table:
        if shape and rows:
            missing = [name for name, member in shape.members.items() if member.required and name not in node]
            self.findings += [Finding("required", f"{path}/{name}", "is missing") for name in missing]
        read = {name: self.member(shape, name, inner, path, rows) for name, inner in node.items() if name != "known"}
        columns = {name: column for name, column in read.items() if column is not None}
        if not shape:
            return Table(rows, columns)
        limits.require(path, len(columns.keys() - shape.members), limits.LATER_FIELDS, "fields of a later version")
        return complete(shape, rows, columns)

    def _ragged(self, shape: Shape | None, node: Tree, path: str, rows: int, known: Mask | None) -> Column:
        offsets = _offsets(node["offsets"], f"{path}/offsets", rows, known)
        members, entries = shape.members if shape else {}, int(offsets[-1])
        if "items" in node:
            items = self.column(members.get("items"), node["items"], f"{path}/items", entries)
            return Lists(offsets, items, known=known)
        keys = expect(self.column(Shape("text"), node["keys"], f"{path}/keys", entries), Text)
        values = self.column(members.get("values"), node["values"], f"{path}/values", entries)
        return Maps(offsets, keys, values, known=known)

    def _choice(self, shape: Shape | None, node: Any, found: str, path: str, rows: int) -> Column:
        if shape and not rows:
            return blank(shape, 0)
        if found == "choice":
            stored = {kind: (option, f"{path}/{kind}") for kind, option in node.items()}
        elif found == "integer" and shape and found not in shape.members:
            stored = {"number": (node, path)}
        else:
            stored = {found: (node, path)}
        columns, counts = {}, np.zeros(rows, np.int8)
        for kind, (option, place) in stored.items():
            if kind == "known":
                raise broken("layout", place, "is not part of a union, whose members say which rows are known")
            if shape and kind not in shape.members:
                expected = " or ".join(KIND_NAMES[member] for member in shape.members)
                raise broken("type", place, f"holds {KIND_NAMES[kind]}, but must hold {expected}")
            columns[kind] = self.column(shape.members[kind] if shape else None, option, place, rows)
            counts += columns[kind].mask
        if (counts > 1).any():
            raise broken("layout", f"{path}[{counts.argmax()}]", "is known in more than one member of the union")
        if shape and not shape.nullable and not counts.all():
            raise broken("required", f"{path}[{counts.argmin()}]", "has no value")
        options = complete(shape, rows, columns).columns if shape else columns
        return Choice(rows, options, known=None if counts.all() else counts > 0)


def _offsets(node: Any, path: str, rows: int, known: Mask | None) -> Ints:
    offsets = _read_numbers(node, "integer", path, rows + 1)
    if offsets[0]:
        raise broken("offsets", path, f"starts at {offsets[0]}")
    falling = offsets[1:] < offsets[:-1]
    if falling.any():
        raise broken("offsets", f"{path}[{falling.argmax() + 1}]", "is below the offset before it")
    if known is not None:
        hidden = (offsets[1:] > offsets[:-1]) & ~known
        if hidden.any():
            raise broken("offsets", path, f"gives entries to row {hidden.argmax()}, which is unknown")
    return offsets


def _coded(node: Tree, path: str, rows: int, known: Mask | None) -> Text:
    stored = _data_set(node["codes"], f"{path}/codes")
    narrow = np.int32 if np.can_cast(stored.dtype, np.int32) else np.int64
    codes = _read_numbers(stored, "integer", f"{path}/codes", rows, known, narrow)
    names = Text.of(_read_strings(node["names"], f"{path}/names"))
    wrong = (codes < 0) | (codes >= len(names))
    if known is not None:
        wrong &= known
    if wrong.any():
        row = wrong.argmax()
        raise broken("codes", f"{path}/codes[{row}]", f"is {codes[row]}, but `names` has {len(names):,}")
    codes = names.codes[codes] if len(names.names) < len(names) else codes.astype(np.int32, copy=False)
    return Text(codes, names.names or [""], known=known)


def _kind_of(node: Any, path: str) -> Kind:
    """The kind of column that `node` is."""
    if not isinstance(node, dict):
        return _DTYPE_KINDS[node.dtype.kind]
    members = frozenset(node) - {"known"}
    if members == {"values"}:
        return _kind_of(_data_set(node["values"], f"{path}/values"), path)
    if members in _GROUPS:
        return _GROUPS[members]
    if members and members <= _OPTIONS:
        return "choice"
    if members & _RESERVED:
        raise broken("layout", path, f"has the members {sorted(members)[:8]}, which together make no column")
    return "table"


def _rows_of(node: Any) -> int | None:
    """How many rows `node` claims to have, without reading it."""
    if not isinstance(node, dict):
        return len(node)
    if "offsets" in node:
        return max((_rows_of(node["offsets"]) or 0) - 1, 0)
    first = [node[name] for name in ("id", "round", "codes") if name in node]
    return next((rows for rows in map(_rows_of, first or node.values()) if rows is not None), None)


def _data_set(node: Any, path: str, rows: int | None = None) -> Any:
    """`node`, if it is a data set with that many values."""
    if isinstance(node, dict):
        raise broken("layout", path, "is a group, but must be a data set")
    if rows is not None and len(node) != rows:
        raise broken("lengths", path, f"has {len(node):,} values, but must have {rows:,}")
    return node


def _read_numbers(node: Any, kind: str, path: str, rows: int, known: Mask | None = None, dtype: Any = None) -> Any:
    """A data set's flags, integers or floats, with zero in unknown rows. No conversion may change a value."""
    found = _kind_of(_data_set(node, path, rows), path)
    if rows and (found == "text" or (found == "flag" and kind != "flag")):
        raise broken("type", path, f"holds {KIND_NAMES[found]}, but must hold {KIND_NAMES[kind]}")
    stored = np.asarray(node)
    if known is not None:
        stored = np.where(known, stored, False)
    with np.errstate(invalid="ignore", over="ignore"):
        values = stored.astype(dtype or DTYPES[kind], copy=False)
        if kind == "number" or np.can_cast(stored.dtype, values.dtype):
            return values
        changed = (values != stored) | ((values < 0) != (stored < 0))
    if changed.any():
        row = int(changed.argmax())
        raise broken("type", f"{path}[{row}]", f"is {stored[row]}, but must be {KIND_NAMES[kind]} that fits 64 bits")
    return values


def _read_strings(node: Any, path: str, rows: int | None = None) -> list[str]:
    """A data set's text."""
    found = _kind_of(_data_set(node, path, rows), path)
    if not len(node):
        return []
    if found != "text":
        raise broken("type", path, f"holds {KIND_NAMES[found]}, but must hold text")
    try:
        return list(map(bytes.decode, np.asarray(node).tolist()))
    except UnicodeDecodeError as error:
        raise broken("text", path, f"holds {error.object[:40]!r}, which is not UTF-8") from None


def _require_size(tree: dict[str, Any]) -> None:
    """Refuse a layout that is past the limits, before any of it is read."""
    for path, limit in limits.TABLE_ROWS.items():
        node: Any = tree
        for name in path.split("/")[1:]:
            node = node.get(name, {}) if isinstance(node, dict) else {}
        limits.require(path, _rows_of(node) or 0, limit, "rows")
    limits.require("the trace", _count(tree, "", 0), limits.OBJECTS, "groups and data sets")
    limits.require("the trace", _memory_of(tree), limits.MEMORY_BYTES, "bytes of values")


def _count(node: Any, path: str, depth: int) -> int:
    """How many groups and data sets `node` is. The root does not count."""
    limits.require(path, depth, limits.DEPTH, "levels")
    if isinstance(node, dict):
        return bool(depth) + sum(_count(member, f"{path}/{name}", depth + 1) for name, member in node.items())
    limits.require(path, len(node), limits.ENTRIES, "values")
    return 1


def _memory_of(node: Any) -> int:
    """The bytes that the data sets under `node` take once they are read, at most."""
    if isinstance(node, dict):
        return sum(map(_memory_of, node.values()))
    return len(node) * {"b": 1, "S": node.dtype.itemsize + 64, "O": 64}.get(node.dtype.kind, 8)
