"""CSV files in which text cannot become a spreadsheet's formula."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError, check_type, public
from tracekit.files import PathLike, output_path, write_atomically
from tracekit.format import as_trace
from tracekit.format.columns import Column, Text
from tracekit.format.trace import Trace
from tracekit.format.traces import journal_of
from tracekit_formats.tidy import TABLES, Tidy

# A spreadsheet that splits at semicolons or tabs starts a new cell inside our quotes too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@＝＋－＠]|[\t\r])")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_BLOCK = 65536


def defused(text: str) -> str:
    """`text`, with an apostrophe in front wherever a spreadsheet would see a formula start.

    >>> defused("=1+1"), defused("-3"), defused("a-b")
    ("'=1+1", '-3', 'a-b')
    """
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'", text)


def _encoded(header: Iterable[str], rows: Iterable[Sequence[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(chain([[defused(title) for title in header]], rows))
    return text.getvalue().encode()


@public
def write_csv(path: PathLike, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write any table, whole or not at all. None is an empty cell."""
    write_atomically(Path(path).expanduser(), _encoded(header, map(_defused_row, rows)))


def _defused_row(row: Sequence[Any]) -> list[Any]:
    check_type("write_csv(): each row", row, Sequence)
    return [defused(cell) if isinstance(cell, str) else cell for cell in row]


def files_of(trace: Trace | PathLike) -> list[Path]:
    """The files that `trace` is read from: its own, and the journal of a run that has not finished."""
    if isinstance(trace, Trace):
        return []
    path = Path(trace).expanduser()
    return [path, *filter(None, [journal_of(path)])]


def table_csv(trace: Trace, name: str) -> bytes:
    """One of the tidy tables. An unknown value is an empty cell, and NaN is `nan`."""
    if name not in TABLES:
        raise TracekitError(f"There is no table {name!r}. Choose from {', '.join(TABLES)}.")
    parts = TABLES[name](trace)
    return _encoded(parts[0], chain.from_iterable(map(_rows, parts)))


def _rows(part: Tidy) -> Iterator[tuple[Any, ...]]:
    columns: list[Column] = [
        replace(column, names=[defused(name) for name in column.names]) if isinstance(column, Text) else column
        for column in part.values()
    ]
    for start in range(0, len(columns[0]), _BLOCK):
        yield from zip(*(column.read(start, min(start + _BLOCK, len(column))) for column in columns), strict=True)


@public
def export_csv(trace: Trace | PathLike, folder: PathLike, *, force: bool = False) -> list[Path]:
    """Write each tidy table to `folder`, as NAME.csv."""
    inputs = files_of(trace)
    trace, folder = as_trace(trace), Path(folder).expanduser()
    if folder.is_file():
        raise TracekitError(f"{folder} is a file. Name a folder for the tables, or choose one with --table.")
    paths = [output_path(folder / f"{name}.csv", "", force=force, inputs=inputs) for name in TABLES]
    for name, path in zip(TABLES, paths, strict=True):
        write_atomically(path, table_csv(trace, name), replace=force)
    return paths
