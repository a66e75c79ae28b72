"""From plain values to columns.

A `Shape` is a field's kind and range, read off the schema's models. `encode` checks values against a shape and builds
their column, and `blank` and `complete` supply the defaults.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tracekit.format import limits
from tracekit.format.columns import Choice, Column, Lists, Maps, Mask, Numbers, Table, Text, offsets_of
from tracekit.format.findings import BrokenRules, Finding, broken, not_a_field, quote

Kind = Literal["flag", "integer", "number", "text", "list", "map", "table", "choice"]
_SCALARS: dict[Any, Kind] = {bool: "flag", int: "integer", float: "number", str: "text"}
_KINDS: dict[type, Kind] = {**_SCALARS, list: "list", dict: "map"}
KIND_NAMES = {
    "flag": "true or false",
    "integer": "a whole number",
    "number": "a number",
    "text": "text",
    "list": "a list",
    "map": "a mapping",
    "table": "a record",
    "choice": "a union",
}
DTYPES = {"flag": np.bool_, "integer": np.int64, "number": np.float64}
NON_FINITE = ("NaN", "Infinity", "-Infinity")
_TYPES: dict[str, set[type]] = {kind: {cls} for cls, kind in _KINDS.items()}
_TYPES |= {"number": {int, float}, "table": {dict}}
_MOST_FINDINGS = 20
Where = Callable[[int], str]


@dataclass(frozen=True)
class Shape:
    """One field. `members` holds a table's fields, a choice's types by kind, a list's `items` or a map's `values`."""

    kind: Kind
    members: Mapping[str, "Shape"] = field(default_factory=dict)
    nullable: bool = False
    required: bool = False
    default: Any = None
    minimum: int | None = None
    finite: bool = False
    allowed: tuple[str, ...] = ()
    description: str = ""


@cache
def shape_of(model: type[BaseModel]) -> Shape:
    """The table that holds rows of `model`."""
    return Shape("table", {name: _field(info) for name, info in model.model_fields.items()}, default={})


def _field(info: FieldInfo) -> Shape:
    shape = _constrained(_annotation(info.annotation), info)
    if info.default_factory is None and not info.is_required():
        shape = replace(shape, default=info.default)
    return replace(shape, required=info.is_required(), description=info.description or "")


def _constrained(shape: Shape, info: FieldInfo) -> Shape:
    # Pydantic's `ge` refuses NaN, so a field that may be NaN gives its minimum as JSON Schema does.
    extra: Any = info.json_schema_extra or {}
    shape = replace(shape, minimum=extra.get("minimum", shape.minimum))
    for rule in info.metadata:
        finite = shape.finite or not getattr(rule, "allow_inf_nan", True)
        shape = replace(shape, minimum=getattr(rule, "ge", shape.minimum), finite=finite)
    return shape


def _annotation(annotation: Any) -> Shape:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _constrained(_annotation(arguments[0]), arguments[1])
    if origin in (Union, UnionType):
        options = [_annotation(argument) for argument in arguments if argument is not NoneType]
        choice = Shape("choice", {option.kind: replace(option, nullable=True) for option in options})
        return replace(choice if len(options) > 1 else options[0], nullable=NoneType in arguments)
    if origin is Literal:
        return Shape("text", allowed=arguments)
    if origin is list:
        return Shape("list", {"items": _annotation(arguments[0])})
    if origin is dict:
        return Shape("map", {"values": _annotation(arguments[1])})
    return Shape(_SCALARS[annotation]) if annotation in _SCALARS else shape_of(annotation)


def shape_of_values(values: Sequence[Any], depth: int = 0) -> Shape:
    """A shape that holds any JSON values, for the fields of a later version."""
    limits.require("a field of a later version", depth, limits.DEPTH, "levels")
    types = set(map(type, values))
    options: dict[str, Shape] = {kind: Shape(kind, nullable=True) for cls, kind in _KINDS.items() if cls in types}
    if list in types:
        items = [item for row in values if type(row) is list for item in row]
        options["list"] = Shape("list", {"items": shape_of_values(items, depth + 1)}, nullable=True)
    if dict in types:
        items = [item for row in values if type(row) is dict for item in row.values()]
        options["map"] = Shape("map", {"values": shape_of_values(items, depth + 1)}, nullable=True)
    if len(options) > 1:
        return Shape("choice", options, nullable=True)
    return next(iter(options.values()), Shape("number", nullable=True))


def encode(shape: Shape, values: Sequence[Any], where: Where = "row {}".format, later: bool = False) -> Column:
    """The column that holds `values`. Records are dicts, whose missing fields take their defaults.

    `where` names a row in an error. Fields that the schema lacks are an error too, unless the values are in a `later`
    version of the format.
    """
    kinds = list(shape.members) if shape.kind == "choice" else [shape.kind]
    fitting = {cls for kind in kinds for cls in _TYPES[kind]}
    if shape.nullable:
        fitting.add(NoneType)
    types = set(map(type, values))
    if not types <= fitting:
        values = _all_converted(values, kinds, fitting, where)
    known = None
    if shape.nullable and types <= {NoneType}:
        return blank(shape, len(values))
    if shape.nullable and NoneType in types:
        known = np.array([value is not None for value in values], bool)
    if shape.kind in DTYPES:
        return _numbers(shape, values, known, where)
    if shape.kind == "text":
        return Text.of(values if known is None else [value or "" for value in values], known)
    if shape.kind == "table":
        return _table(shape, values, where, later)
    if shape.kind == "choice":
        return Choice(len(values), _options(shape, values, where), known=known)
    return _ragged(shape, values, known, where, later)


def _all_converted(values: Sequence[Any], kinds: Sequence[str], fitting: set[type], where: Where) -> list[Any]:
    converted = list(values)
    findings: list[Finding] = []
    for row, value in enumerate(values):
        if type(value) not in fitting and len(findings) < _MOST_FINDINGS:
            try:
                converted[row] = _converted(value, kinds, fitting, where, row)
            except BrokenRules as error:
                findings += error.findings
    if findings:
        raise BrokenRules(findings)
    return converted


def _converted(value: Any, kinds: Sequence[str], fitting: set[type], where: Where, row: int) -> Any:
    """`value` as one of the `fitting` types, where only one thing can be meant."""
    if isinstance(value, np.generic):
        value = value.item()
    elif isinstance(value, tuple):
        value = list(value)
    if type(value) in fitting:
        return value
    if "number" in kinds and value in NON_FINITE:
        return float(value)
    if "integer" in kinds and type(value) is float and value.is_integer() and abs(value) < 2**53:
        return int(value)
    if "text" in kinds and type(value) is int:
        return str(value)
    if value is None and kinds in (["list"], ["map"], ["table"]):
        return [] if kinds == ["list"] else {}
    if value is None:
        raise broken("required", where(row), "has no value")
    expected = " or ".join(KIND_NAMES[kind] for kind in kinds)
    raise broken("type", where(row), f"is {quote(value)}, but must be {expected}")


def _numbers(shape: Shape, values: Sequence[Any], known: Mask | None, where: Where) -> Numbers:
    filled = values if known is None else [0 if value is None else value for value in values]
    try:
        return Numbers(np.array(filled, DTYPES[shape.kind]), known=known)
    except OverflowError:
        row = max(range(len(filled)), key=lambda row: abs(filled[row]) if type(filled[row]) is int else 0)
        raise broken("type", where(row), "is too large for a 64-bit number") from None


def _table(shape: Shape, rows: Sequence[dict[str, Any]], where: Where, later: bool) -> Table:
    present = dict.fromkeys(chain.from_iterable(rows))
    unknown = [name for name in present if name not in shape.members]
    columns, findings = {}, []
    for name in () if later else unknown[:_MOST_FINDINGS]:
        row = next(row for row, fields in enumerate(rows) if name in fields)
        findings.append(Finding("known-fields", _inside(where, name)(row), not_a_field(name, shape.members)))
    for name, member in shape.members.items():
        if name in present or member.required:
            values = [row.get(name, member.default) for row in rows]
            try:
                columns[name] = encode(member, values, _inside(where, name), later)
            except BrokenRules as error:
                findings += error.findings
    if findings:
        raise BrokenRules(findings)
    limits.require("a table", len(unknown), limits.LATER_FIELDS, "fields of a later version")
    for name in unknown:
        values = [row.get(name) for row in rows]
        columns[name] = encode(shape_of_values(values), values, _inside(where, name))
    return complete(shape, len(rows), columns)


def _inside(where: Where, name: str) -> Where:
    shown = name if name.isidentifier() and len(name) < 60 else quote(name)
    return lambda row: f"{where(row)}.{shown}".lstrip(".")


def _options(shape: Shape, values: Sequence[Any], where: Where) -> dict[str, Column]:
    """A choice's column for each type. Whole numbers count as numbers where it has no column for them."""
    kinds = {cls: _KINDS[cls] if _KINDS.get(cls) in shape.members else "number" for cls in set(map(type, values))}
    return {
        name: encode(member, [value if kinds[type(value)] == name else None for value in values], where)
        if name in kinds.values()
        else blank(member, len(values))
        for name, member in shape.members.items()
    }


def _ragged(shape: Shape, values: Sequence[Any], known: Mask | None, where: Where, later: bool) -> Lists | Maps:
    rows = values if known is None else [value or {} for value in values]
    offsets, entries = offsets_of(list(map(len, rows))), list(chain.from_iterable(rows))

    def within(entry: int) -> str:
        row = int(np.searchsorted(offsets, entry, "right")) - 1
        return f"{where(row)}[{entry - offsets[row] if shape.kind == 'list' else quote(entries[entry])}]"

    if shape.kind == "list":
        return Lists(offsets, encode(shape.members["items"], entries, within, later), known=known)
    mapped = list(chain.from_iterable(map(dict.values, rows)))
    return Maps(offsets, Text.of(entries), encode(shape.members["values"], mapped, within, later), known=known)


def blank(shape: Shape, length: int) -> Column:
    """A column of `length` default values, which takes no memory."""

    def constant(value: Any, dtype: Any, size: int = length) -> Any:
        return np.ndarray(size, dtype, np.array(value, dtype).tobytes(), strides=(0,))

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


def join(shape: Shape, columns: Sequence[Column]) -> Column:
    """The rows of all the columns, one column after the other."""
    parts: list[Any] = [column for column in columns if len(column)]
    if len(parts) < 2:
        return parts[0] if parts else columns[0]
    length = sum(map(len, parts))
    known = None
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
