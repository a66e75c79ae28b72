"""The schema seen as columns: each field's kind and range, read off the pydantic models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tracekit.checks import limits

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


def kind_of(cls: type) -> Kind | None:
    """The kind of column that holds plain values of this class."""
    return _KINDS.get(cls)


def shape_of_values(values: Sequence[Any], depth: int = 0) -> Shape:
    """A shape that holds any JSON values, for the fields of a later version."""
    limits.require("a field of a later version", depth, limits.DEPTH, "levels")
    types = set(map(type, values))
    options: dict[str, Shape] = {kind: Shape(kind, nullable=True) for cls, kind in _KINDS.items() if cls in types}
    for cls, kind, member in ((list, "list", "items"), (dict, "map", "values")):
        if kind in options:
            inner = chain.from_iterable(
                row.values() if isinstance(row, dict) else row for row in values if type(row) is cls
            )
            options[kind] = replace(options[kind], members={member: shape_of_values(list(inner), depth + 1)})
    if len(options) > 1:
        return Shape("choice", options, nullable=True)
    return next(iter(options.values()), Shape("number", nullable=True))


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
