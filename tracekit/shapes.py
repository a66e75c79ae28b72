"""The schema seen as columns: each field's kind and range, read off the pydantic models."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

Kind = Literal["flag", "integer", "number", "text", "list", "map", "table", "choice"]
_SCALARS: dict[Any, Kind] = {bool: "flag", int: "integer", float: "number", str: "text"}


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
