"""What a group or data set of the layout holds, told from its own structure, and its arrays in the types we use."""

import re
from typing import Any

import numpy as np

from tracekit.format import limits
from tracekit.format.encoding import DTYPES, KIND_NAMES, Kind
from tracekit.format.findings import broken

OPTIONS = {"flag", "integer", "number", "text", "list", "map"}
RESERVED = OPTIONS | {"known", "values", "codes", "names", "offsets", "items", "keys"}
_GROUPS: dict[frozenset[str], Kind] = {
    frozenset({"codes", "names"}): "text",
    frozenset({"offsets", "items"}): "list",
    frozenset({"offsets", "keys", "values"}): "map",
}
_DTYPE_KINDS: dict[str, Kind] = {"b": "flag", "i": "integer", "u": "integer", "f": "number", "S": "text", "O": "text"}


def kind_of_node(node: Any, path: str) -> Kind:
    """The kind of column that `node` is."""
    if not isinstance(node, dict):
        return _DTYPE_KINDS[node.dtype.kind]
    members = frozenset(node) - {"known"}
    if members == {"values"}:
        return kind_of_node(data_set(node["values"], f"{path}/values"), path)
    if members in _GROUPS:
        return _GROUPS[members]
    if members and members <= OPTIONS:
        return "choice"
    if members & RESERVED:
        raise broken("layout", path, f"has the members {sorted(members)[:8]}, which together make no column")
    return "table"


def rows_of_node(node: Any) -> int | None:
    """How many rows `node` claims to have, without reading it."""
    if not isinstance(node, dict):
        return len(node)
    if "offsets" in node:
        return max((rows_of_node(node["offsets"]) or 0) - 1, 0)
    first = [node[name] for name in ("id", "round", "codes") if name in node]
    return next((rows for rows in map(rows_of_node, first or node.values()) if rows is not None), None)


def require_field_name(name: str, path: str) -> None:
    if name in RESERVED or not re.fullmatch(r"\w[\w.-]{0,254}", name, re.ASCII):
        raise broken("field-names", path, "cannot be the name of a field")


def data_set(node: Any, path: str, rows: int | None = None) -> Any:
    """`node`, if it is a data set with that many values."""
    if isinstance(node, dict):
        raise broken("layout", path, "is a group, but must be a data set")
    if rows is not None and len(node) != rows:
        raise broken("lengths", path, f"has {len(node):,} values, but must have {rows:,}")
    return node


def numbers(node: Any, kind: str, path: str, rows: int, known: np.ndarray | None = None, dtype: Any = None) -> Any:
    """A data set's flags, integers or floats, with zero in unknown rows. No conversion may change a value."""
    found = kind_of_node(data_set(node, path, rows), path)
    if rows and (found == "text" or (found == "flag" and kind != "flag")):
        raise broken("type", path, f"holds {KIND_NAMES[found]}, but must hold {KIND_NAMES[kind]}")
    stored = np.asarray(node)
    if known is not None:
        stored = np.where(known, stored, False)
    with np.errstate(invalid="ignore", over="ignore"):
        values = stored.astype(dtype or DTYPES[kind], copy=False)
        exact = kind == "number" or np.can_cast(stored.dtype, values.dtype)
        if not exact and (changed := (values != stored) | ((values < 0) != (stored < 0))).any():
            row = int(changed.argmax())
            raise broken(
                "type", f"{path}[{row}]", f"is {stored[row]}, but must be {KIND_NAMES[kind]} that fits 64 bits"
            )
    return values


def strings(node: Any, path: str, rows: int | None = None) -> list[str]:
    """A data set's text."""
    found = kind_of_node(data_set(node, path, rows), path)
    if not len(node):
        return []
    if found != "text":
        raise broken("type", path, f"holds {KIND_NAMES[found]}, but must hold text")
    try:
        return list(map(bytes.decode, np.asarray(node).tolist()))
    except UnicodeDecodeError as error:
        raise broken("text", path, f"holds {error.object[:40]!r}, which is not UTF-8") from None


def memory_of(node: Any) -> int:
    """The bytes that the data sets under `node` take once they are read, at most."""
    if isinstance(node, dict):
        return sum(map(memory_of, node.values()))
    return len(node) * {"b": 1, "S": node.dtype.itemsize + 64, "O": 64}.get(node.dtype.kind, 8)


def require_size(tree: dict[str, Any]) -> None:
    """Refuse a layout that is past the limits, before any of it is read."""
    for path, limit in limits.TABLE_ROWS.items():
        node: Any = tree
        for name in path.split("/")[1:]:
            node = node.get(name, {}) if isinstance(node, dict) else {}
        limits.require(path, rows_of_node(node) or 0, limit, "rows")
    limits.require("the trace", _count(tree, "", 0), limits.OBJECTS, "groups and data sets")
    limits.require("the trace", memory_of(tree), limits.MEMORY_BYTES, "bytes of values")


def _count(node: Any, path: str, depth: int) -> int:
    limits.require(path, depth, limits.DEPTH, "levels")
    if isinstance(node, dict):
        return bool(depth) + sum(_count(member, f"{path}/{name}", depth + 1) for name, member in node.items())
    limits.require(path, len(node), limits.ENTRIES, "values")
    return 1
