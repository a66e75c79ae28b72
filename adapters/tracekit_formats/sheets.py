"""A table as people save it, with its header found and its clutter left out."""

import logging
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, dropwhile, islice, zip_longest

from tracekit.errors import TracekitError
from tracekit.wording import counted, listed
from tracekit_formats.cells import HEAD, Row
from tracekit_formats.names import folded, label_in, role_of
from tracekit_formats.numbers import is_number
from tracekit_formats.options import Options

log = logging.getLogger("tracekit")
_NOTE = re.compile(r"^\W|:|\S+ \S+ \S+")
"""What tells a remark right under the table from the first cell of a row that was cut off."""


@dataclass(frozen=True)
class Sheet:
    titles: list[str]
    rows: Iterable[Row]
    """Each as wide as `titles`. They can be read once."""
    delimiter: str | None
    options: Options

    def named(self, title: str, flag: str) -> int:
        """The column that the user called `title`. One that has no title goes by its number."""
        if title not in self.titles and title.isdecimal() and self.titles[int(title) - 1 : int(title)] == [""]:
            return int(title) - 1
        for same in (str, folded):
            if len(found := [place for place, name in enumerate(self.titles) if same(name) == same(title)]) == 1:
                return found[0]
        problem = "more than one column" if found else "no column"
        raise TracekitError(f"{flag}: it has {problem} {title!r}. Its columns are {listed(self.titles, 20)}.")

    def typed(self, column: int) -> str:
        """The column as it is named on a command line."""
        return shlex.quote(self.titles[column] or str(column + 1))

    def said_none(self, option: str | None) -> bool:
        return option == "none" and "none" not in self.titles

    def with_role(self, role: str, title: str | None = None, flag: str = "--ignore-column") -> int | None:
        """The column that the user named or, failing that, the one whose title gives it this role."""
        if title is not None:
            return self.named(title, flag)
        found = [place for place, name in enumerate(self.titles) if role_of(name) == role]
        if len(found) > 1:
            names = " or ".join(repr(self.titles[place]) for place in found)
            raise TracekitError(f"the {role.replace('_', ' ')} column could be {names}. Settle it with {flag}.")
        return found[0] if found else None

    def client_column(self) -> int | None:
        if self.said_none(self.options.client_column):
            return None
        found = self.with_role("client", self.options.client_column, "--client-column")
        return self.with_role("id", flag="--client-column") if found is None else found

    def kept(self) -> set[int]:
        """The columns that the user has vouched for."""
        return {self.named(title, "--keep-column") for title in self.options.keep_columns or ()}

    def filtered(self, column: int) -> bool:
        """Whether the user has chosen rows by this column."""
        return any(folded(title) == folded(self.titles[column]) for title, _ in self.options.conditions())

    def peek(self, count: int) -> tuple["Sheet", list[Row]]:
        """The first rows, and a sheet from which they can be read again."""
        rows = iter(self.rows)
        head = list(islice(rows, count))
        return replace(self, rows=chain(head, rows)), head

    def place(self, row: Row, column: int) -> str:
        return f"line {row.line}, column {self.titles[column]!r}"


def read_sheet(rows: Iterator[Row], delimiter: str | None, options: Options) -> Sheet:
    filled = _after_gaps(dropwhile(lambda row: not row.cells or row.cells[0].startswith("# "), rows))
    head = list(islice(filled, HEAD))
    start = _header([row for row, _ in head], options)
    if start + 1 < len(head) and _continues(head[start][0], head[start + 1][0]):
        start += 1
    header = _completed(head[start][0], head[start - 1][0]) if start else head[0][0]
    # A table that starts further right has empty columns before it. One untitled column may hold ids.
    first = next(place for place, cell in enumerate(header.cells) if cell)
    if first and any(any(row.cells[first - 1 : first]) for row, _ in head[start + 1 :]):
        first -= 1
    sheet = Sheet(header.cells, (), delimiter, options)
    ignored = {sheet.named(title, "--ignore-column") for title in options.ignore_columns or ()}
    # A workbook does not store the empty cells at a row's end, and cannot be cut off.
    needed = _needed_cells(header, [row for row, _ in head[start + 1 :]], ignored) if delimiter else 0
    body = _body(header, chain(head[start + 1 :], filled), needed)
    kept = [place for place in range(first, _extent(header.cells)) if place not in ignored]
    chosen = _chosen(replace(sheet, rows=body)) if options.where else body
    if kept == list(range(len(header.cells))):
        return Sheet(header.cells, chosen, delimiter, options)
    narrowed = (Row(row.line, [row.cells[place] for place in kept]) for row in chosen)
    return Sheet([header.cells[place] for place in kept], narrowed, delimiter, options)


def _after_gaps(rows: Iterable[Row]) -> Iterator[tuple[Row, bool]]:
    """The rows that hold something, each with whether an empty one came before it."""
    gap = False
    for row in rows:
        if filled := any(row.cells):
            yield row, gap
        gap = not filled


def _extent(cells: Sequence[str]) -> int:
    return max((place + 1 for place, cell in enumerate(cells) if cell), default=0)


def _header(head: Sequence[Row], options: Options) -> int:
    """The position of the header: the first row that is about as full as the fullest, best with a title we know."""
    if not head:
        raise TracekitError("it is empty.")
    fill = [sum(map(bool, row.cells)) for row in head]
    full = [place for place, count in enumerate(fill) if count + (not head[place].cells[0]) >= 0.75 * max(fill)]
    asked = {folded(title) for title in (options.client_column, options.label_column) if title}
    known = [
        place
        for place, row in enumerate(head)
        if any(
            cell and (folded(cell) in asked or role_of(cell) in ("client", "id", "label", "round"))
            for cell in row.cells[:100]
        )
    ]
    for place in full:
        cells = [cell for cell in head[place].cells if cell]
        if place in known:
            return place
        if sum(map(is_number, cells)) > len(cells) / 2:
            break
    cells = [cell for cell in head[full[0]].cells if cell]
    numbered = any(
        cells[skip:] == [str(base + n) for n in range(len(cells) - skip)] for base in (0, 1) for skip in (0, 1)
    )
    if (
        len(cells) > 1
        and all(map(is_number, cells[1:]))
        and head[full[0]].cells[0]
        and not (numbered and len(cells) > 2)
    ):
        if full[0] - 1 in known and fill[full[0] - 1] > 1:
            return full[0] - 1
        raise TracekitError(
            f"line {head[full[0]].line} should be the header, but holds numbers. "
            "Add a header that starts with `client` and names the other columns."
        )
    return full[0]


def _continues(header: Row, below: Row) -> bool:
    """Whether `below` has the titles of a group of columns, over which the header has one merged cell."""
    pairs = list(dropwhile(lambda pair: not any(pair), zip_longest(header.cells, below.cells, fillvalue="")))
    return below.line == header.line + 1 and not pairs[0][1] and any(own and not upper for upper, own in pairs)


def _completed(header: Row, above: Row) -> Row:
    """A title that is merged over two rows, such as `Total` beside a group of labels, stands in the upper one."""
    if above.line != header.line - 1 or sum(map(bool, above.cells)) < 2:
        return header
    pairs = zip_longest(header.cells, above.cells[: max(len(header.cells), _extent(above.cells))], fillvalue="")
    return Row(header.line, [own or (upper if role_of(upper) not in (None, "label") else "") for own, upper in pairs])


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
    width, extent, notes = len(header.cells), _extent(header.cells), list[Row]()
    for row, after_gap in rows:
        cells = row.cells
        if cells == header.cells:
            continue
        set_apart = after_gap or notes or (len(cells) == 1 and _NOTE.search(cells[0]))
        if extent > 1 and set_apart and sum(map(bool, cells)) == 1:
            notes.append(row)
            continue
        if notes:
            raise TracekitError(
                f"line {notes[0].line} holds only {''.join(notes[0].cells)!r}, in the middle of the table. "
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
        yield row if len(cells) == width else Row(row.line, [*cells, *[""] * width][:width])
    if notes:
        log.info("Left out the text under the table, from line %s on.", notes[0].line)


def _chosen(sheet: Sheet) -> Iterator[Row]:
    """The rows that have, in each named column, one of the values given for it."""
    wanted: dict[int, set[str]] = {}
    for title, value in sheet.options.conditions():
        wanted.setdefault(sheet.named(title, "--where"), set()).add(value)
    same = str if sheet.options.case_sensitive else str.casefold
    wanted = {column: {same(label_in(value)) for value in values} for column, values in wanted.items()}
    seen: dict[int, dict[str, bool]] = {column: {} for column in wanted}
    for row in sheet.rows:
        keep = True
        for column, verdicts in seen.items():
            if (cell := row.cells[column]) not in verdicts:
                verdicts[cell] = same(label_in(cell)) in wanted[column]
            keep &= verdicts[cell]
        if keep:
            yield row
    for column, verdicts in seen.items():
        if missing := wanted[column] - {same(label_in(cell)) for cell in verdicts}:
            values = listed(list(verdicts), 10)
            raise TracekitError(
                f"--where: no row has {min(missing)!r} as its {sheet.titles[column]}. It holds {values}."
            )
