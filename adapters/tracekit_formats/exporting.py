"""A trace as tidy tables, with one row an observation and one plain value a cell: as data frames, and as CSV."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tracekit.errors import TracekitError, check_type, public
from tracekit.files import PathLike, output_path, write_atomically
from tracekit.format import as_trace
from tracekit.format.columns import Choice, Column, Ints, Numbers, Table, Text, expect
from tracekit.format.storage import journal_of
from tracekit.format.trace import Trace

if TYPE_CHECKING:
    import pandas as pd

Tidy = dict[str, Column]
"""Columns by title."""
# A spreadsheet that splits at semicolons or tabs starts a new cell inside our quotes too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠]|[\t\r])")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_BLOCK = 65536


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
        for name, parts in _TABLES.items()
    }


@public
def export_csv(trace: Trace | PathLike, folder: PathLike, *, force: bool = False) -> list[Path]:
    """Write each tidy table to `folder`, as NAME.csv."""
    inputs = files_of(trace)
    trace, folder = as_trace(trace), Path(folder).expanduser()
    if folder.is_file():
        raise TracekitError(f"{folder} is a file. Name a folder for the tables, or choose one with --table.")
    paths = [output_path(folder / f"{name}.csv", "", force=force, inputs=inputs) for name in _TABLES]
    for name, path in zip(_TABLES, paths, strict=True):
        write_atomically(path, table_csv(trace, name), replace=force)
    return paths


def files_of(trace: Trace | PathLike) -> list[Path]:
    """The files that `trace` is read from: its own, and the journal of a run that has not finished."""
    if isinstance(trace, Trace):
        return []
    path = Path(trace).expanduser()
    return [path, *filter(None, [journal_of(path)])]


# CSV, in which text cannot become a spreadsheet's formula


def table_csv(trace: Trace, name: str) -> bytes:
    """One of the tidy tables. An unknown value is an empty cell, and NaN is `nan`."""
    if name not in _TABLES:
        raise TracekitError(f"There is no table {name!r}. Choose from {', '.join(_TABLES)}.")
    parts = _TABLES[name](trace)
    return _encoded(parts[0], chain.from_iterable(map(_rows, parts)))


@public
def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write any table, whole or not at all. None is an empty cell."""
    write_atomically(Path(path).expanduser(), _encoded(header, map(_defused_row, rows)))


def _encoded(header: Iterable[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(chain([[_defused(title) for title in header]], rows))
    return text.getvalue().encode()


def _rows(part: Tidy) -> Iterator[tuple[Any, ...]]:
    columns: list[Column] = [
        replace(column, names=[_defused(name) for name in column.names]) if isinstance(column, Text) else column
        for column in part.values()
    ]
    for start in range(0, len(columns[0]), _BLOCK):
        yield from zip(*(column.read(start, min(start + _BLOCK, len(column))) for column in columns), strict=True)


def _defused_row(row: Sequence[Any]) -> list[Any]:
    check_type("write_csv(): each row", row, Sequence)
    return [_defused(cell) if isinstance(cell, str) else cell for cell in row]


def _defused(text: str) -> str:
    """`text`, with an apostrophe in front wherever a spreadsheet would see a formula start.

    >>> _defused("=1+1"), _defused("-3"), _defused("a-b")
    ("'=1+1", '-3', 'a-b')
    """
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


# The tables


def _changes(trace: Trace) -> list[Tidy]:
    keys, table = _profiles(trace)[1]
    return [keys | {name: column for name, column in _plain(table).items() if name != "round"}]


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


def _round_metrics(trace: Trace) -> list[Tidy]:
    rounds, parts = trace.round_table, []
    for group in ("central", "train", "evaluate"):
        keys = {"round": rounds.columns["round"], "group": _constant(group, len(rounds))}
        parts += _metrics(keys, rounds.table("metrics"), group)
    return parts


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


def _plain(table: Table) -> Tidy:
    """The columns that have one value a row."""
    return {name: column for name, column in table.columns.items() if isinstance(column, Numbers | Text)}


def _taken(column: Column, rows: Ints) -> Column:
    """These rows of a column."""
    known = None if column.known is None else column.known[rows]
    if isinstance(column, Text):
        return Text(column.codes[rows], column.names, known=known)
    return Numbers(expect(column, Numbers).values[rows], known=known)


def _at(keys: Tidy, rows: Ints) -> Tidy:
    return {name: _taken(column, rows) for name, column in keys.items()}


def _constant(text: str, length: int) -> Text:
    return Text(np.zeros(length, np.int32), [text])


_TABLES: Mapping[str, Callable[[Trace], list[Tidy]]] = {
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
