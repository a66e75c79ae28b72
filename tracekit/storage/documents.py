"""The JSON form of a trace."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tracekit.checks import limits
from tracekit.checks.content import checked
from tracekit.checks.findings import broken, quote
from tracekit.columns import Table, expect
from tracekit.encoding import encode
from tracekit.schema import FORMAT_VERSION, Document
from tracekit.shapes import shape_of
from tracekit.storage.versions import is_later
from tracekit.trace import Trace
from tracekit.wording import spelled

_STRICT = json.JSONEncoder(allow_nan=False, check_circular=False)


def to_json(trace: Trace) -> str:
    """The whole trace as strict JSON, with a line for each client and round.

    >>> from_json(to_json(Trace([{"id": "a", "volume": 3}]))).clients[0].volume
    3
    """
    single = {"format_version": trace.format_version, "run": trace.run_table.read()[0]}
    single |= {name: column.read()[0] for name, column in trace.later.items()}
    parts = ["{", *(f"\n {dumps(name)}: {dumps(value)}," for name, value in single.items())]
    parts += ['\n "clients": [', *_lines(trace.client_table, 1024), "\n ],"]
    parts += ['\n "rounds": [', *_lines(trace.round_table, 8), "\n ]\n}"]
    limits.require("the JSON", sum(map(len, parts)), limits.JSON_BYTES, "bytes")
    return "".join(parts)


def _lines(table: Table, block: int) -> Iterator[str]:
    for start in range(0, len(table), block):
        yield ",\n  " if start else "\n  "
        yield ",\n  ".join(map(dumps, table.read(start, start + block)))


def dumps(value: Any) -> str:
    """Strict JSON on one line, with NaN and the infinities as strings."""
    try:
        return _STRICT.encode(value)
    except ValueError:
        return _STRICT.encode(spelled(value))


def from_json(text: str | bytes) -> Trace:
    """The trace in a JSON document, which needs no more than `clients` with their `id`."""
    limits.require("the JSON", len(text), limits.JSON_BYTES, "bytes")
    return from_document(loads(text))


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
