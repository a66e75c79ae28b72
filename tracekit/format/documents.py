"""The JSON form of a trace."""

import gc
import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pydantic_core

from tracekit.format import limits
from tracekit.format.columns import Table, expect
from tracekit.format.encoding import encode, shape_of
from tracekit.format.findings import broken, quote
from tracekit.format.rules import checked
from tracekit.format.trace import Trace, is_later
from tracekit.schema import FORMAT_VERSION, Document


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector, which would search millions of new dicts for cycles that JSON cannot have."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def to_json(trace: Trace) -> str:
    """The whole trace as strict JSON, with a line for each client and round.

    >>> from_json(to_json(Trace([{"id": "a", "volume": 3}]))).clients[0].volume
    3
    """
    return json_bytes(trace).decode()


def json_bytes(trace: Trace) -> bytes:
    """`to_json`, as it goes into a file."""
    single = {"format_version": trace.format_version, "run": trace.run_table.read()[0]}
    single |= {name: column.read()[0] for name, column in trace.later.items()}
    text = io.BytesIO()
    text.write(b"{")
    text.writelines(b"\n %b: %b," % (dumps(name), dumps(value)) for name, value in single.items())
    tables = ((b'\n "clients": [', trace.client_table, 1024), (b'\n ],\n "rounds": [', trace.round_table, 8))
    with _no_collection():
        for opening, table, block in tables:
            text.write(opening)
            for start in range(0, len(table), block):
                text.write(b",\n  " if start else b"\n  ")
                text.write(b",\n  ".join(map(dumps, table.read(start, start + block))))
                limits.require("the JSON", text.tell(), limits.JSON_BYTES, "bytes")
    text.write(b"\n ]\n}\n")
    return text.getvalue()


def dumps(value: Any) -> bytes:
    """Strict JSON on one line, with NaN and the infinities as strings."""
    return pydantic_core.to_json(value, inf_nan_mode="strings", ensure_ascii=True)


def from_json(text: str | bytes) -> Trace:
    """The trace in a JSON document, which needs no more than `clients` with their `id`."""
    limits.require("the JSON", len(text), limits.JSON_BYTES, "bytes")
    return from_document(loads(text))


@_no_collection()
def from_document(document: Any) -> Trace:
    """The trace in JSON that has been parsed already."""
    if not isinstance(document, dict):
        raise broken("type", "the JSON", f"is {quote(document)}, but must be an object with `clients`")
    version = document.get("format_version", FORMAT_VERSION)
    # As a number, any other version is ambiguous: 1.10 is 1.1.
    version = "1.0" if type(version) in (int, float) and version == 1 else version
    later = is_later(version)
    shape = shape_of(Document)
    # Misspelt keys are reported first, since one of them is probably `clients`.
    shape = replace(shape, members={**shape.members, "clients": replace(shape.members["clients"], nullable=True)})
    table = expect(encode(shape, [document | {"format_version": version}], lambda _: "", later), Table)
    if document.get("clients") is None:
        raise broken("required", "clients", "is missing")
    extra = {name: column for name, column in table.columns.items() if name not in shape.members}
    return checked(Trace(table.table("clients"), table.table("rounds"), table.table("run"), version, extra))


@_no_collection()
def loads(text: str | bytes) -> Any:
    """Parsed JSON, in which no object has a key twice."""
    try:
        return json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise broken("json", f"line {error.lineno}, column {error.colno}", f"is not JSON ({error.msg})") from None
    except UnicodeDecodeError as error:
        raise broken("json", f"byte {error.start}", f"is not {error.encoding.upper()}") from None
    except RecursionError:
        raise broken("limits", "the JSON", "is nested too deeply") from None
    except ValueError:
        raise broken("type", "the JSON", "has a number that is too large for 64 bits") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise broken("unique-keys", f"the key {quote(key)} in {quote(fields)}", "is given more than once")
    return fields
