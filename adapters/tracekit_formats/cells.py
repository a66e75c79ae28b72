"""From a CSV or .xlsx file to rows of text."""

import codecs
import csv
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit_formats.options import Options

MOST_BYTES = 2 << 30
HEAD = 100
"""How many rows are looked at to find the delimiter and the header."""


class Row(NamedTuple):
    line: int
    cells: list[str]


def _tidied(text: str) -> str:
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text).strip().strip("\u200b\ufeff")


def text_rows(path: Path, options: Options) -> tuple[Iterator[Row], str]:
    """A delimited file's rows, and its delimiter."""
    lines = _lines(path, options.encoding)
    head = list(islice(lines, HEAD))
    if head and head[0].strip().lower().startswith("sep=") and len(head[0].rstrip("\r\n")) == 5:
        delimiter, head[0] = head[0][4], "\n"
    else:
        delimiter = max("\t;|,", key=lambda candidate: _regularity(head, candidate))
    reader = csv.reader(chain(head, lines), delimiter=delimiter, skipinitialspace=True, strict=True)

    def rows() -> Iterator[Row]:
        try:
            for cells in reader:
                yield Row(reader.line_num, [_tidied(cell) for cell in cells])
        except csv.Error as error:
            raise TracekitError(f"line {reader.line_num} cannot be read ({error}). Check its quotes.") from None

    return rows(), delimiter


def _lines(path: Path, encoding: str) -> Iterator[str]:
    try:
        with path.open(
            encoding="utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding, newline=""
        ) as file:
            yield from file
    except LookupError:
        raise TracekitError(f"--encoding {encoding} is not a text encoding. Try cp1252 or utf-16.") from None
    except UnicodeError:
        raise TracekitError(
            f"it is not {encoding.upper()} text. Save it as CSV UTF-8, or pass --encoding, such as cp1252 or utf-16."
        ) from None


def _regularity(lines: list[str], delimiter: str) -> int:
    """How many lines this delimiter splits into the same number of cells. On a tie, a comma is a decimal comma."""
    try:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter) if len(cells) > 1)
    except csv.Error:
        return 0
    return max(widths.values(), default=0)


def sheet_rows(path: Path, options: Options) -> Iterator[Row]:
    """A workbook's rows. Numbers keep the zeros that their cell's format puts in front."""
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise TracekitError(f"it unpacks to more than the limit of {MOST_BYTES >> 30} GiB.")
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            values, formulas = (load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            name = _choose_sheet(values, options.sheet)
            for book in (values, formulas):
                book[name].reset_dimensions()
            for line, (cells, typed) in enumerate(zip(values[name].rows, formulas[name].rows, strict=True), 1):
                yield Row(line, [_shown(*pair) for pair in zip(cells, typed, strict=True)])
    except (TracekitError, OSError):
        raise
    except Exception as error:  # openpyxl lets out whatever its zip and XML readers raise.
        raise TracekitError(f"it is not a readable .xlsx workbook ({error}).") from None


def _choose_sheet(book: Any, wanted: str | None) -> str:
    names = [
        sheet.title
        for sheet in book.worksheets
        if wanted
        or (
            sheet.sheet_state == "visible"
            and any(sum(cell is not None for cell in row) > 1 for row in islice(sheet.values, HEAD))
        )
    ]
    found = [name for name in names if not wanted or name.casefold() == wanted.casefold()]
    if len(found) == 1 or not names:
        return str(found[0] if found else book.worksheets[0].title)
    problem = f"it has no sheet {wanted!r}" if wanted else "it has several sheets"
    raise TracekitError(f"{problem}. Choose one with --sheet: {', '.join(names)}.")


def _shown(cell: Any, typed: Any) -> str:
    value = cell.value
    if value is None:
        # A formula that no spreadsheet has computed yet is not an empty cell.
        return str(typed.value) if typed.data_type == "f" else ""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if cell.number_format.endswith("0%"):
            return f"{100 * value:.14e}%"
        if value % 1 == 0:
            return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
        # Written with three decimals, it could be taken for a thousands mark.
        return repr(value) + "0" * (abs(value) > 1 and len(repr(value).partition(".")[2]) == 3)
    return _tidied(str(value))
