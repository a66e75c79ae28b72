"""From a CSV or .xlsx file, as people save it, to a `Sheet`: its cells, then its header, then its body."""

import codecs
import csv
import logging
import re
import unicodedata
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, dropwhile, islice, zip_longest
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit.wording import counted, listed
from tracekit_formats.names import folded, label_in, role_of
from tracekit_formats.options import ImportOptions
from tracekit_formats.sheet import Row, Sheet, is_number

log = logging.getLogger("tracekit")
MOST_BYTES = 2 << 30
WORKBOOKS = (".xlsx", ".xlsm")
_TOP = 100
"""How many rows are looked at to find the delimiter and the header."""
_NOTE = re.compile(r"^\W|:|\S+ \S+ \S+")
"""What tells a remark right under the table from the first cell of a row that was cut off."""


def open_sheet(path: Path, options: ImportOptions) -> Sheet:
    """The table in a workbook or a delimited text file."""
    if path.suffix.lower() in WORKBOOKS:
        return sheet_of(_workbook_rows(path, options.sheet), options)
    lines = _lines(path, options.encoding)
    top = list(islice(lines, _TOP))
    if top and top[0].strip().lower().startswith("sep=") and len(top[0].rstrip("\r\n")) == 5:
        delimiter = top[0][4]
        top[0] = "\n"
    else:
        # On a tie, a comma is a decimal comma.
        delimiter = max("\t;|,", key=lambda candidate: _regularity(top, candidate))
    return sheet_of(_text_rows(chain(top, lines), delimiter), options, delimiter)


def sheet_of(rows: Iterable[Row], options: ImportOptions, delimiter: str | None = None) -> Sheet:
    """The table among these rows, without its clutter and without what --where and --ignore-column leave out."""
    filled = _after_gaps(dropwhile(lambda row: not row.cells or row.cells[0].startswith("# "), rows))
    marked = list(islice(filled, _TOP))
    top = [row for row, _ in marked]
    start = _header(top, options)
    if start + 1 < len(top) and _continues(top[start], top[start + 1]):
        start += 1
    header = _completed(top[start], top[start - 1]) if start else top[0]
    below = top[start + 1 :]
    # A table that starts further right has empty columns before it. One untitled column may hold ids.
    first = next(column for column, cell in enumerate(header.cells) if cell)
    if first and any(any(row.cells[first - 1 : first]) for row in below):
        first -= 1
    sheet = Sheet(header.cells, (), delimiter, options)
    ignored = {sheet.named(title, "--ignore-column") for title in options.ignore_columns or ()}
    # A workbook does not store the empty cells at a row's end, and cannot be cut off.
    needed = _needed_cells(header, below, ignored) if delimiter else 0
    sheet = replace(sheet, rows=_body(header, chain(marked[start + 1 :], filled), needed))
    if options.where:
        sheet = replace(sheet, rows=_chosen(sheet))
    columns = [column for column in range(first, _extent(header.cells)) if column not in ignored]
    if len(columns) == len(header.cells):
        return sheet
    narrowed = (Row(row.line, [row.cells[column] for column in columns]) for row in sheet.rows)
    return replace(sheet, titles=[header.cells[column] for column in columns], rows=narrowed)


# The cells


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
    """How many lines this delimiter splits into the same number of cells."""
    try:
        widths = Counter(len(cells) for cells in csv.reader(lines, delimiter=delimiter) if len(cells) > 1)
    except csv.Error:
        return 0
    return max(widths.values(), default=0)


def _text_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            yield Row(reader.line_num, [_tidied(cell) for cell in cells])
    except csv.Error as error:
        raise TracekitError(f"line {reader.line_num} cannot be read ({error}). Check its quotes.") from None


def _tidied(text: str) -> str:
    return text.strip() if text.isascii() else unicodedata.normalize("NFC", text).strip().strip("\u200b\ufeff")


def _workbook_rows(path: Path, wanted: str | None) -> Iterator[Row]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MOST_BYTES:
                raise TracekitError(f"it unpacks to more than the limit of {MOST_BYTES >> 30} GiB.")
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            values, formulas = (load_workbook(file, read_only=True, data_only=only) for only in (True, False))
            name = _worksheet(values, wanted)
            for book in (values, formulas):
                book[name].reset_dimensions()
            for line, (cells, typed) in enumerate(zip(values[name].rows, formulas[name].rows, strict=True), 1):
                yield Row(line, [_shown(*pair) for pair in zip(cells, typed, strict=True)])
    except (TracekitError, OSError):
        raise
    except Exception as error:  # openpyxl lets out whatever its zip and XML readers raise.
        raise TracekitError(f"it is not a readable .xlsx workbook ({error}).") from None


def _worksheet(book: Any, wanted: str | None) -> str:
    """The name of the `wanted` worksheet, or else of the only visible one that holds a table."""
    names = [sheet.title for sheet in book.worksheets if wanted or _shows_table(sheet)]
    found = [name for name in names if not wanted or name.casefold() == wanted.casefold()]
    if len(found) == 1 or not names:
        return found[0] if found else book.worksheets[0].title
    problem = f"it has no sheet {wanted!r}" if wanted else "it has several sheets"
    raise TracekitError(f"{problem}. Choose one with --sheet: {', '.join(names)}.")


def _shows_table(sheet: Any) -> bool:
    return sheet.sheet_state == "visible" and any(len(row) - row.count(None) > 1 for row in islice(sheet.values, _TOP))


def _shown(cell: Any, typed: Any) -> str:
    """A workbook's cell as text. A number keeps the zeros that its format puts in front."""
    value = cell.value
    if value is None:
        # A formula that no spreadsheet has computed yet is not an empty cell.
        return str(typed.value) if typed.data_type == "f" else ""
    if type(value) not in (int, float):
        return _tidied(str(value))
    if cell.number_format.endswith("0%"):
        return f"{100 * value:.14e}%"
    if value % 1 == 0:
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    # With three decimals, the point could be taken for a thousands mark.
    return f"{value}0" if abs(value) > 1 and len(str(value).partition(".")[2]) == 3 else str(value)


# The header


def _header(top: Sequence[Row], options: ImportOptions) -> int:
    """The position of the header: the first row that is about as full as the fullest, best with a title we know."""
    if not top:
        raise TracekitError("it is empty.")
    fill = [sum(map(bool, row.cells)) for row in top]
    full = [place for place, count in enumerate(fill) if count + (not top[place].cells[0]) >= 0.75 * max(fill)]
    asked = {folded(title) for title in (options.client_column, options.label_column) if title}

    def has_known_title(row: Row) -> bool:
        titles = filter(None, row.cells[:100])
        return any(folded(title) in asked or role_of(title) in ("client", "id", "label", "round") for title in titles)

    for place in full:
        if has_known_title(top[place]):
            return place
        if sum(map(is_number, top[place].cells)) > fill[place] / 2:
            break
    place = full[0]
    if not _is_body(top[place]):
        return place
    if place and has_known_title(top[place - 1]) and fill[place - 1] > 1:
        return place - 1
    raise TracekitError(
        f"line {top[place].line} should be the header, but holds numbers. "
        "Add a header that starts with `client` and names the other columns."
    )


def _is_body(row: Row) -> bool:
    """Whether the row is a name and numbers. Numbers that count up from 0 or 1 are the titles of labels."""
    cells = list(filter(None, row.cells))
    numbered = len(cells) > 2 and any(
        cells[skip:] == [str(base + n) for n in range(len(cells) - skip)] for base in (0, 1) for skip in (0, 1)
    )
    return len(cells) > 1 and bool(row.cells[0]) and all(map(is_number, cells[1:])) and not numbered


def _continues(header: Row, below: Row) -> bool:
    """Whether `below` has the titles of a group of columns, over which the header has one merged cell."""
    pairs = list(dropwhile(lambda pair: not any(pair), zip_longest(header.cells, below.cells, fillvalue="")))
    return below.line == header.line + 1 and not pairs[0][1] and any(own and not upper for upper, own in pairs)


def _completed(header: Row, above: Row) -> Row:
    """The header with the titles that are merged over two rows, as `Total` is beside a group of labels."""
    if above.line != header.line - 1 or sum(map(bool, above.cells)) < 2:
        return header
    pairs = zip_longest(header.cells, above.cells[: max(len(header.cells), _extent(above.cells))], fillvalue="")
    return Row(header.line, [own or (upper if role_of(upper) not in (None, "label") else "") for own, upper in pairs])


def _extent(cells: Sequence[str]) -> int:
    """How many cells there are up to the last filled one."""
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)


# The body


def _after_gaps(rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
    """The rows that hold something, each with whether an empty one came before it."""
    gap = False
    for row in rows:
        if filled := any(row.cells):
            yield row, gap
        gap = not filled


def _needed_cells(header: Row, head: Sequence[Row], ignored: set[int]) -> int:
    """How many cells a whole row has. Remarks, and metrics of only some rounds, may be left off its end."""
    by_round = any(role_of(title) == "round" for title in header.cells)
    needed = _extent(header.cells)
    while needed > 1:
        cells = [row.cells[needed - 1] for row in head if len(row.cells) >= needed]
        left_off = any(1 < len(row.cells) < needed for row in head[:-1]) or not cells
        if needed - 1 not in ignored and not (left_off and (by_round or (cells and not any(map(is_number, cells))))):
            break
        needed -= 1
    return needed


def _body(header: Row, rows: Iterable[tuple[Row, bool]], needed: int) -> Iterator[Row]:
    """The rows, as wide as the header, without repeats of the header and notes under the table."""
    width, extent = len(header.cells), _extent(header.cells)
    note = None
    for row, after_gap in rows:
        cells = row.cells
        if cells == header.cells:
            continue
        set_apart = after_gap or note or (len(cells) == 1 and _NOTE.search(cells[0]))
        if extent > 1 and set_apart and sum(map(bool, cells)) == 1:
            note = note or row
            continue
        if note:
            raise TracekitError(
                f"line {note.line} holds only {note.first_filled()!r}, in the middle of the table. "
                "Fill in the row or remove it."
            )
        if len(cells) < needed:
            raise TracekitError(
                f"line {row.line} ({listed(cells, 3)}) has {counted(len(cells), 'cell')}, and the header on line "
                f"{header.line} has {extent}. The file may be cut off. Complete the row or remove it."
            )
        if any(cells[extent:]):
            raise TracekitError(
                f"line {row.line} has {counted(_extent(cells), 'cell')}, and the header on line {header.line} has "
                f"{extent}. Give every column a title, and put quotes around cells that hold the delimiter."
            )
        yield row if len(cells) == width else Row(row.line, (cells + [""] * width)[:width])
    if note:
        log.info("Left out the text under the table, from line %s on.", note.line)


def _chosen(sheet: Sheet) -> Iterator[Row]:
    """The rows that have, in each column that --where names, one of the values given for it."""
    same = str if sheet.options.case_sensitive else str.casefold
    wanted: dict[int, set[str]] = {}
    for title, value in sheet.options.conditions():
        wanted.setdefault(sheet.named(title, "--where"), set()).add(same(label_in(value)))
    seen: dict[int, dict[str, str]] = {column: {} for column in wanted}
    for row in sheet.rows:
        keep = True
        for column, values in seen.items():
            cell = row.cells[column]
            if cell not in values:
                values[cell] = same(label_in(cell))
            keep &= values[cell] in wanted[column]
        if keep:
            yield row
    for column, values in seen.items():
        if missing := wanted[column].difference(values.values()):
            held = listed(list(values), 10)
            raise TracekitError(f"--where: no row has {min(missing)!r} as its {sheet.titles[column]}. It holds {held}.")
