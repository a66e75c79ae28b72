"""A trace as tidy tables: one row an observation, and one plain value a cell."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.errors import public
from tracekit.files import PathLike
from tracekit.format import as_trace
from tracekit.format.columns import Choice, Column, Ints, Numbers, Table, Text, expect
from tracekit.format.trace import Trace

if TYPE_CHECKING:
    import pandas as pd

Tidy = dict[str, Column]


def _taken(column: Column, rows: Ints) -> Column:
    known = None if column.known is None else column.known[rows]
    if isinstance(column, Text):
        return Text(column.codes[rows], column.names, known=known)
    return Numbers(expect(column, Numbers).values[rows], known=known)


def _at(keys: Tidy, rows: Ints) -> Tidy:
    return {name: _taken(column, rows) for name, column in keys.items()}


def _constant(text: str, length: int) -> Text:
    return Text(np.zeros(length, np.int32), [text])


def _plain(table: Table) -> Tidy:
    return {name: column for name, column in table.columns.items() if isinstance(column, Numbers | Text)}


def _profiles(trace: Trace) -> list[tuple[Tidy, Table]]:
    """The first profiles and the changed ones, each with its client and the round from which it holds."""
    clients, changes = trace.client_table, trace.client_table.table("changes")
    first: Tidy = {"id": clients.columns["id"], "from_round": Numbers(np.zeros(len(clients), np.int64))}
    later = {"id": _taken(first["id"], clients.lists("changes").owners), "from_round": changes.columns["round"]}
    return [(first, clients), (later, changes)]


def _entry_keys(trace: Trace) -> Tidy:
    rounds, entries = trace.round_table, trace.client_round_table
    number = _taken(rounds.columns["round"], rounds.lists("clients").owners)
    return {"round": number, "id": entries.columns["id"], "phase": entries.columns["phase"]}


def _label_counts(trace: Trace) -> list[Tidy]:
    return [
        _at(keys, counts.owners)
        | {"split": _constant(split, len(counts.keys)), "label": counts.keys, "count": counts.values}
        for keys, table in _profiles(trace)
        for split, counts in (("train", table.maps("label_counts")), ("evaluate", table.maps("eval_label_counts")))
    ]


def _client_extras(trace: Trace) -> list[Tidy]:
    return [
        _at(keys, values.owners)
        | {"kind": _constant(kind, len(values.keys)), "name": values.keys}
        | {"value": Text.of([str(value) for value in values.values.read()])}
        for keys, table in _profiles(trace)
        for kind, values in (("custom", table.maps("custom")), ("origin", table.maps("origins")))
    ]


def _metrics(keys: Tidy, table: Table, field: str) -> list[Tidy]:
    """Scalar metrics, then the items of list metrics with their positions."""
    metrics = table.maps(field)
    values, keys = expect(metrics.values, Choice), _at(keys, metrics.owners) | {"metric": metrics.keys}
    scalars, lists = np.flatnonzero(values.numbers("number").mask), values.lists("list")
    unplaced = Numbers(np.zeros(len(scalars), np.int64), known=np.zeros(len(scalars), bool))
    positions = Numbers(np.arange(len(lists.items)) - lists.offsets[lists.owners])
    return [
        _at(keys, scalars) | {"position": unplaced, "value": Numbers(values.numbers("number").values[scalars])},
        _at(keys, lists.owners) | {"position": positions, "value": lists.items},
    ]


def _round_metrics(trace: Trace) -> list[Tidy]:
    rounds, parts = trace.round_table, []
    for group in ("central", "train", "evaluate"):
        keys = {"round": rounds.columns["round"], "group": _constant(group, len(rounds))}
        parts += _metrics(keys, rounds.table("metrics"), group)
    return parts


def _changes(trace: Trace) -> list[Tidy]:
    keys, table = _profiles(trace)[1]
    return [keys | {name: column for name, column in _plain(table).items() if name != "round"}]


TABLES: Mapping[str, Callable[[Trace], list[Tidy]]] = {
    "clients": lambda trace: [{"id": trace.client_table.columns["id"]} | _plain(trace.client_table)],
    "changes": _changes,
    "label_counts": _label_counts,
    "client_extras": _client_extras,
    "rounds": lambda trace: [_plain(trace.round_table)],
    "round_metrics": _round_metrics,
    "client_rounds": lambda trace: [_entry_keys(trace) | _plain(trace.client_round_table)],
    "client_metrics": lambda trace: _metrics(_entry_keys(trace), trace.client_round_table, "metrics"),
}
"""Each table comes in parts with the same columns, which go one under the other."""


@public
def to_frames(trace: Trace | PathLike) -> dict[str, "pd.DataFrame"]:
    """The tidy tables as pandas data frames, by name. An unknown integer is `pd.NA`, and an unknown float NaN."""
    import pandas as pd

    def series(column: Column) -> Any:
        if isinstance(column, Text):
            return pd.array(np.array([*column.names, None], object)[np.where(column.mask, column.codes, -1)], "string")
        numbers = expect(column, Numbers)
        if numbers.values.dtype.kind == "f":
            return numbers.floats()
        values = numbers.values.astype(np.int64)
        return values if column.known is None else pd.arrays.IntegerArray(values, ~column.known)

    trace = as_trace(trace)
    return {
        name: pd.concat(
            [pd.DataFrame({title: series(column) for title, column in part.items()}) for part in parts(trace)],
            ignore_index=True,
        )
        for name, parts in TABLES.items()
    }
