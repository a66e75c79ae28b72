"""From the file's layout to columns, checking its structure. No data set is read before its length is found right."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tracekit.format import limits, nodes
from tracekit.format.columns import Choice, Column, Ints, Lists, Maps, Mask, Numbers, Table, Text, expect
from tracekit.format.encoding import DTYPES, KIND_NAMES, Shape, blank, complete, shape_of
from tracekit.format.findings import BrokenRules, Finding, broken, not_a_field
from tracekit.format.packing import TABLES, Tree
from tracekit.format.trace import Trace
from tracekit.format.versions import is_later


def unpack(tree: Tree, version: str) -> Trace:
    """The trace that `tree` lays out. The error lists every column that is wrong."""
    reader = _Reader(is_later(version))
    nodes.require_size(tree)
    if "clients" not in tree:
        raise broken("required", "/clients", "is missing")
    shape, columns = Shape("table", {name: shape_of(model) for name, model in TABLES.items()}), {}
    for name, node in (Tree(run={}, rounds={}) | tree).items():
        rows = nodes.rows_of_node(node)
        rows = 1 if name == "run" or (rows is None and name not in TABLES) else rows or 0
        column = reader.member(shape, name, node, "", rows)
        if column is not None:
            columns[name] = column if name in TABLES or rows == 1 else Lists(np.array([0, rows]), column)
    if reader.findings:
        raise BrokenRules(reader.findings)
    run, clients, rounds = (expect(columns.pop(name), Table) for name in TABLES)
    return Trace(clients, rounds, run, version, columns)


@dataclass
class _Reader:
    later: bool
    findings: list[Finding] = field(default_factory=list)

    def member(self, table: Shape | None, name: str, node: Any, parent: str, rows: int) -> Column | None:
        """One field of a table, or `None` once what is wrong with it has been noted."""
        shape, path = table.members.get(name) if table else None, f"{parent}/{name}"
        try:
            if table and not shape and not self.later:
                raise broken("known-fields", path, not_a_field(name, table.members))
            nodes.require_field_name(name, path)
            return self.column(shape, node, path, rows)
        except BrokenRules as error:
            self.findings += error.findings
            return None

    def column(self, shape: Shape | None, node: Any, path: str, rows: int) -> Column:
        """`shape` is `None` inside a later version's field, where the layout alone tells what is stored."""
        limits.require(path, rows, limits.TABLE_ROWS.get(path, limits.ENTRIES), "rows")
        found = nodes.kind_of_node(node, path)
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
            return Text.of(nodes.strings(values, path, rows), known)
        return Numbers(nodes.numbers(values, kind, path, rows, known), known=known)

    def _known(self, shape: Shape | None, node: Any, path: str, rows: int) -> Mask | None:
        if not isinstance(node, dict) or "known" not in node:
            return None
        known = nodes.numbers(node["known"], "flag", f"{path}/known", rows)
        if known.all():
            return None
        if shape and not shape.nullable:
            raise broken("required", f"{path}[{known.argmin()}]", "has no value")
        return known

    def _table(self, shape: Shape | None, node: Tree, path: str, rows: int) -> Table:
        for name, member in shape.members.items() if shape and rows else ():
            if member.required and name not in node:
                self.findings.append(Finding("required", f"{path}/{name}", "is missing"))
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
        else:
            stored = {"number" if found == "integer" and shape and found not in shape.members else found: (node, path)}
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
    offsets = nodes.numbers(node, "integer", path, rows + 1)
    if offsets[0]:
        raise broken("offsets", path, f"starts at {offsets[0]}")
    if (falling := offsets[1:] < offsets[:-1]).any():
        raise broken("offsets", f"{path}[{falling.argmax() + 1}]", "is below the offset before it")
    if known is not None and (hidden := (offsets[1:] > offsets[:-1]) & ~known).any():
        raise broken("offsets", path, f"gives entries to row {hidden.argmax()}, which is unknown")
    return offsets


def _coded(node: Tree, path: str, rows: int, known: Mask | None) -> Text:
    stored = nodes.data_set(node["codes"], f"{path}/codes")
    narrow = np.int32 if np.can_cast(stored.dtype, np.int32) else np.int64
    codes = nodes.numbers(stored, "integer", f"{path}/codes", rows, known, narrow)
    names = Text.of(nodes.strings(node["names"], f"{path}/names"))
    wrong = (codes < 0) | (codes >= len(names))
    if (wrong := wrong if known is None else wrong & known).any():
        row = wrong.argmax()
        raise broken("codes", f"{path}/codes[{row}]", f"is {codes[row]}, but `names` has {len(names):,}")
    codes = names.codes[codes] if len(names.names) < len(names) else codes.astype(np.int32, copy=False)
    return Text(codes, names.names or [""], known=known)
