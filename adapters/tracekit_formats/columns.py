"""A sheet's columns as numbers."""

import re
import shlex
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit_formats.cells import Row
from tracekit_formats.names import are_serial, is_identifier, is_private, role_of
from tracekit_formats.numbers import is_missing, is_number, read_numbers
from tracekit_formats.sheets import Sheet

Floats = NDArray[np.float64]
PROFILE_NUMBERS = ("batch_size", "epochs", "volume", "distinct_labels", "eval_volume", "learning_rate", "accumulation")
_DATE = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}(?:$|[ T])")
_FILE = re.compile(r"\S+\.[a-z][a-z0-9]{1,3}")
_ANNOTATED = re.compile(r"[<>≤≥~≈]\s*[0-9][0-9.,]*|[0-9][0-9.,\s]*(\(.*\)|±.*|\*+)")


def holds_text(rows: Sequence[Row], column: int) -> bool:
    """Whether the column has words, and no numbers, formulas or figures such as `<5` and `25 (10%)`."""
    texts = [text for text in {row.cells[column] for row in rows} if not is_missing(text)]
    return bool(texts) and not any(is_number(text) or text[0] == "=" or _ANNOTATED.fullmatch(text) for text in texts)


def numbers_rows(rows: Sequence[Row], column: int) -> bool:
    """Whether the column counts the rows, from 0 or from 1."""
    return any(all(row.cells[column] == str(number) for number, row in enumerate(rows, first)) for first in (0, 1))


def identifies_rows(sheet: Sheet, rows: Sequence[Row], column: int) -> bool:
    """Whether each row has a value of its own here, as with the number, the code or the file name of a sample."""
    cells = {row.cells[column] for row in rows}
    if len(cells) < len(rows):
        return False
    if is_identifier(sheet.titles[column]):
        return True
    if not holds_text(rows, column) or all(_DATE.match(cell) for cell in cells):
        return False
    return are_serial(cells) or all(_FILE.fullmatch(cell) for cell in cells)


def where_advice(sheet: Sheet, rows: Sequence[Row], keys: Sequence[int], columns: Sequence[int]) -> str:
    """The option that chooses among rows with the same `keys`, by the one of `columns` that tells them apart."""
    telling = [
        column
        for column in columns
        if not is_private(sheet.titles[column])
        and role_of(sheet.titles[column]) != "id"
        and len({tuple(row.cells[place] for place in (*keys, column)) for row in rows}) == len(rows)
    ]
    sizes = {column: len({row.cells[column] for row in rows}) for column in telling}
    if not sizes or min(sizes.values()) == len(rows) > 2:
        return "--where COLUMN=VALUE"
    column = min(sizes, key=sizes.__getitem__)
    return "--where " + shlex.quote(f"{sheet.titles[column]}={rows[0].cells[column]}")


def numbers_in(sheet: Sheet, rows: Sequence[Row], columns: Sequence[int], *, counts: bool) -> tuple[Floats, NDArray]:
    """The rows' values in these columns, with NaN for empty cells, and which cells are not empty."""
    texts = {text for text in {row.cells[column] for row in rows for column in columns} if not is_missing(text)}
    if words := {text for text in texts if not is_number(text)}:
        row, column = next((row, column) for row in rows for column in columns if row.cells[column] in words)
        text = row.cells[column]
        fix = "Write one plain number there"
        if text[0] == "=":
            fix = "Open and save it in a spreadsheet, so that its formulas have values"
        elif len(columns) > 1 and not _ANNOTATED.fullmatch(text):
            fix += ". If the column holds neither counts nor metrics, leave it out with --ignore-column"
        raise TracekitError(f"{sheet.place(row, column)}: {text!r} is not a number. {fix}.")
    values = read_numbers(texts, sheet.delimiter, sheet.options.decimal, counts=counts)
    places = {text: place for place, text in enumerate(values)}
    codes = np.array([[places.get(row.cells[column], -1) for column in columns] for row in rows], np.int32)
    codes = codes.reshape(len(rows), len(columns))
    return np.array([*values.values(), np.nan])[codes], codes >= 0


def require(sheet: Sheet, rows: Sequence[Row], columns: Sequence[int], fine: NDArray, problem: str) -> None:
    """Refuse the first cell that is not `fine`."""
    if not fine.all():
        place, column = np.argwhere(~fine.reshape(len(rows), -1))[0]
        row = rows[place]
        raise TracekitError(f"{sheet.place(row, columns[column])}: {row.cells[columns[column]]!r} {problem}.")


def is_whole(values: Floats) -> NDArray[np.bool_]:
    """Which values are whole, not negative, and small enough for a float to hold exactly."""
    return (values >= 0) & (values < 2**53) & (values == np.floor(values))


def profile_values(sheet: Sheet, rows: Sequence[Row], role: str, column: int, values: Floats) -> list[float | None]:
    """One of `PROFILE_NUMBERS` for each row."""
    if role == "learning_rate":
        require(sheet, rows, [column], ~(values < 0) & ~np.isinf(values), "is not a learning rate")
        return [None if np.isnan(value) else value for value in values.tolist()]
    if role in ("batch_size", "epochs"):
        require(sheet, rows, [column], np.array(["%" not in row.cells[column] for row in rows]), "is a percentage")
    least = int(role in ("batch_size", "accumulation"))
    fine = np.isnan(values) | (is_whole(values) & (values >= least))
    require(sheet, rows, [column], fine, f"is not a whole number of {least} or more")
    return [None if value != value else int(value) for value in values.tolist()]
