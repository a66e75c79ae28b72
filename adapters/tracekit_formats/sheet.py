"""`Sheet`, a table as rows of text, and what every reader asks of it: which column is which, and what it holds."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.names import are_serial, folded, is_identifier, is_private, role_of
from tracekit_formats.options import ImportOptions

Floats = NDArray[np.float64]
HEAD = 1000
"""How many rows are looked at to tell what the columns hold."""
IF_SAMPLES = "If each row is a sample, name its labels with --label-column, or pass --label-column none."
NAME_CLIENTS = (
    "Name the clients' column with --client-column{}, or pass --client-column none if all rows are one client's."
)
_FLAGS = {"client": "--client-column", "id": "--client-column", "label": "--label-column"}
_MISSING = frozenset({"", "-", "–", "—", "na", "n/a", "#n/a", "null", "none"})
_DATE = re.compile(r"[0-9]{1,4}([-/.])[0-9]{1,2}\1[0-9]{1,4}(?:$|[ T])")
_FILE = re.compile(r"\S+\.[a-z][a-z0-9]{1,3}")
_ANNOTATED = re.compile(r"[<>≤≥~≈]\s*[0-9][0-9.,]*|[0-9][0-9.,\s]*(\(.*\)|±.*|\*+)")
_NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)
_PATTERNS = {
    mark: re.compile(
        rf"[+-]?(?=\{mark}?[0-9])(?P<whole>[0-9]*|[1-9][0-9]{{0,2}}(?:[{other} '’\xa0\u202f][0-9]{{3}})+)"
        rf"(?:\{mark}(?P<part>[0-9]*))?(?P<power>[eE][+-]?[0-9]+)?\s*%?"
    )
    for mark, other in (".,", ",.")
}


class Row(NamedTuple):
    line: int
    cells: list[str]

    def first_filled(self) -> str:
        return next(filter(None, self.cells), "")


@dataclass(frozen=True)
class Sheet:
    """A table's titles and rows, and the options that it is imported with. A column is its place among the titles."""

    titles: list[str]
    rows: Iterable[Row]
    """Each as wide as `titles`. They can be read once."""
    delimiter: str | None
    options: ImportOptions

    def peek(self) -> tuple["Sheet", list[Row]]:
        """A sheet with the same rows, and the first `HEAD` of them."""
        rows = iter(self.rows)
        head = list(islice(rows, HEAD))
        return replace(self, rows=chain(head, rows)), head

    def named(self, title: str, flag: str) -> int:
        """The column that the user called `title`. One that has no title goes by its number."""
        if title not in self.titles and title.isdecimal() and self.titles[int(title) - 1 : int(title)] == [""]:
            return int(title) - 1
        for same in (str, folded):
            found = [column for column, name in enumerate(self.titles) if same(name) == same(title)]
            if len(found) == 1:
                return found[0]
        problem = "more than one column" if found else "no column"
        raise TracekitError(f"{flag}: it has {problem} {title!r}. Its columns are {listed(self.titles, 20)}.")

    def with_role(self, role: str, title: str | None = None) -> int | None:
        """The column that the user called `title` or, failing that, the one whose title gives it this role."""
        if title is not None:
            return self.named(title, _FLAGS[role])
        return self.only(role, [column for column, name in enumerate(self.titles) if role_of(name) == role])

    def only(self, role: str, found: Sequence[int]) -> int | None:
        """The one column that was found for a role, or None. Several are refused."""
        if len(found) > 1:
            names = " or ".join(repr(self.titles[column]) for column in found)
            flag = _FLAGS.get(role, "--ignore-column")
            raise TracekitError(f"the {role.replace('_', ' ')} column could be {names}. Settle it with {flag}.")
        return found[0] if found else None

    def client_column(self) -> int | None:
        """The column of clients or, failing that, one that is only called `id` or `name`."""
        if self.said_none(self.options.client_column):
            return None
        found = self.with_role("client", self.options.client_column)
        return self.with_role("id") if found is None else found

    def label_column(self) -> int | None:
        title = self.options.label_column
        return None if self.said_none(title) else self.with_role("label", title)

    def said_none(self, option: str | None) -> bool:
        """Whether an option says that there is no such column."""
        return option == "none" and "none" not in self.titles

    @cached_property
    def kept(self) -> set[int]:
        """The columns that --keep-column names."""
        return {self.named(title, "--keep-column") for title in self.options.keep_columns or ()}

    def filtered(self, column: int) -> bool:
        """Whether --where chooses rows by this column."""
        return any(folded(title) == folded(self.titles[column]) for title, _ in self.options.conditions())

    def typed(self, column: int) -> str:
        """The column as it is named on a command line."""
        return shlex.quote(self.titles[column] or str(column + 1))

    def where(self, row: Row, column: int) -> str:
        """The option that chooses the rows that are like `row` in this column."""
        return "--where " + shlex.quote(f"{self.titles[column]}={row.cells[column]}")

    def place(self, row: Row, column: int) -> str:
        return f"line {row.line}, column {self.titles[column]!r}"

    def numbers(self, rows: Sequence[Row], columns: Sequence[int], *, counts: bool = True) -> tuple[Floats, NDArray]:
        """The rows' values in these columns, with NaN for empty cells, and which cells are not empty."""
        texts = {text for text in {row.cells[column] for row in rows for column in columns} if not _is_missing(text)}
        if words := {text for text in texts if not is_number(text)}:
            row, column = next((row, column) for row in rows for column in columns if row.cells[column] in words)
            text = row.cells[column]
            fix = "Write one plain number there"
            if text[0] == "=":
                fix = "Open and save it in a spreadsheet, so that its formulas have values"
            elif len(columns) > 1 and not _ANNOTATED.fullmatch(text):
                fix += ". If the column holds neither counts nor metrics, leave it out with --ignore-column"
            raise TracekitError(f"{self.place(row, column)}: {text!r} is not a number. {fix}.")
        values = _parse_all(texts, self.delimiter, self.options.decimal, counts=counts)
        places = {text: place for place, text in enumerate(values)}
        codes = np.array([[places.get(row.cells[column], -1) for column in columns] for row in rows], np.int32)
        codes = codes.reshape(len(rows), len(columns))
        return np.array([*values.values(), np.nan])[codes], codes >= 0

    def require(self, rows: Sequence[Row], columns: Sequence[int], fine: NDArray, problem: str) -> None:
        """Refuse the first cell that is not `fine`."""
        if not fine.all():
            place, column = np.argwhere(~fine.reshape(len(rows), -1))[0]
            row = rows[place]
            raise TracekitError(f"{self.place(row, columns[column])}: {row.cells[columns[column]]!r} {problem}.")


def require_rows(rows: Sequence[Row]) -> None:
    if not rows:
        raise TracekitError("it has a header and no rows.")


# What a column holds


def cells_in(rows: Iterable[Row], column: int) -> set[str]:
    return {row.cells[column] for row in rows}


def distinct(rows: Iterable[Row], *columns: int) -> int:
    """How many different rows there are, going by these columns alone."""
    pick = itemgetter(*columns)
    return len({pick(row.cells) for row in rows})


def holds_text(rows: Sequence[Row], column: int) -> bool:
    """Whether the column has words, and no numbers, formulas or figures such as `<5` and `25 (10%)`."""
    texts = [text for text in cells_in(rows, column) if not _is_missing(text)]
    return bool(texts) and not any(is_number(text) or text[0] == "=" or _ANNOTATED.fullmatch(text) for text in texts)


def is_row_number(rows: Sequence[Row], column: int) -> bool:
    """Whether the column counts the rows, from 0 or from 1."""
    return any(all(row.cells[column] == str(number) for number, row in enumerate(rows, first)) for first in (0, 1))


def identifies_rows(sheet: Sheet, rows: Sequence[Row], column: int) -> bool:
    """Whether each row has a value of its own here, as with the number, the code or the file name of a sample."""
    cells = cells_in(rows, column)
    if len(cells) < len(rows):
        return False
    if is_identifier(sheet.titles[column]):
        return True
    if not holds_text(rows, column) or all(map(_DATE.match, cells)):
        return False
    return are_serial(cells) or all(map(_FILE.fullmatch, cells))


def where_advice(sheet: Sheet, rows: Sequence[Row], keys: Sequence[int], columns: Sequence[int]) -> str:
    """The option that chooses among rows with the same `keys`, by the one of `columns` that tells them apart."""
    sizes = {
        column: distinct(rows, column)
        for column in columns
        if not is_private(sheet.titles[column])
        and role_of(sheet.titles[column]) != "id"
        and distinct(rows, *keys, column) == len(rows)
    }
    if not sizes or min(sizes.values()) == len(rows) > 2:
        return "--where COLUMN=VALUE"
    return sheet.where(rows[0], min(sizes, key=sizes.__getitem__))


def setting_values(sheet: Sheet, rows: Sequence[Row], role: str, column: int, values: Floats) -> list[float | None]:
    """The `values` of a column such as `batch_size` or `volume`, checked, and with None for an empty cell."""
    if role == "learning_rate":
        sheet.require(rows, [column], ~(values < 0) & ~np.isinf(values), "is not a learning rate")
        return [None if value != value else value for value in values.tolist()]
    if role in ("batch_size", "epochs"):
        sheet.require(rows, [column], np.array(["%" not in row.cells[column] for row in rows]), "is a percentage")
    least = int(role in ("batch_size", "accumulation"))
    fine = np.isnan(values) | (is_whole(values) & (values >= least))
    sheet.require(rows, [column], fine, f"is not a whole number of {least} or more")
    return [None if value != value else int(value) for value in values.tolist()]


def check_totals(sheet: Sheet, totals: Sequence[Row], columns: Sequence[int], samples: int) -> None:
    """Refuse totals that disagree with `samples`: rows are missing, or a client has an unlucky name."""
    if not totals or not columns or sheet.options.where:
        return
    if any(row.cells[column].startswith("=") for row in totals for column in columns):
        return
    values, given = sheet.numbers(totals, columns)
    stated = np.nansum(values, axis=1)
    # There is a grand total, or the subtotals add up to it.
    if given.all() and samples not in (*stated, stated.sum()):
        raise TracekitError(
            f"line {totals[-1].line} looks like the totals, but has {stated[-1]:,.0f} samples where the other rows "
            f"have {samples:,}. Correct or remove it or, if it is a client, rename it."
        )


# Numbers as people write them: with a decimal point or comma, thousands marked in some way, and percent signs


def parse(text: str, mark: str) -> float | None:
    """`text` as a number with this decimal mark. A percentage is the fraction that it stands for.

    >>> parse("1.234,5", ","), parse("1.234,5", "."), parse("12 %", ".")
    (1234.5, None, 0.12)
    """
    text = text.replace("−", "-")
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    match = _PATTERNS[mark].fullmatch(text)
    if not match:
        return None
    whole = re.sub("[^0-9]", "", match["whole"])
    part = match["part"] or "0"
    if text.endswith("%"):
        # Moving the point keeps 0.9% at 0.009, which a division does not.
        whole, part = whole[:-2], whole[-2:].zfill(2) + part
    value = float(f"0{whole}.{part}{match['power'] or ''}")
    return -value if text.startswith("-") else value


def number_in(text: str) -> float | None:
    """`text` as a number with a decimal point or, failing that, a decimal comma."""
    value = parse(text, ".")
    return parse(text, ",") if value is None else value


def is_number(text: str) -> bool:
    return number_in(text) is not None


def is_whole(values: Floats) -> NDArray[np.bool_]:
    """Which values are whole, not negative, and small enough for a float to hold exactly."""
    return (values >= 0) & (values < 2**53) & (values == np.floor(values))


def _is_missing(text: str) -> bool:
    return text.lower() in _MISSING


def _parse_all(texts: Collection[str], delimiter: str | None, mark: str | None, *, counts: bool) -> dict[str, float]:
    """The value of each of `texts`, under the one decimal mark that fits them all.

    Where both fit and disagree, as for 1.234, the mark under which they are whole numbers wins if they are `counts`.
    """
    fitting, unread = [], []
    for each in mark or _PATTERNS:
        values = {text: value for text in texts if (value := parse(text, each)) is not None}
        if len(values) == len(texts):
            fitting.append(values)
        else:
            unread.append(min(text for text in texts if text not in values))
    if not fitting and mark:
        raise TracekitError(f"{unread[0]!r} is not a number with --decimal {mark}")
    if not fitting:
        raise TracekitError(f"it mixes decimal marks: {unread[0]!r} and {unread[1]!r}. Write its numbers in one way.")
    doubtful = min((text for text in texts if repr(fitting[0][text]) != repr(fitting[-1][text])), default=None)
    if doubtful is None or (delimiter == "," and not any("," in text for text in texts)):
        return fitting[0]
    whole = [values for values in fitting if all(value % 1 == 0 for value in values.values())]
    if counts and len(whole) == 1:
        return whole[0]
    raise TracekitError(
        f"{doubtful!r} could be {fitting[0][doubtful]:g} or {fitting[1][doubtful]:g}. "
        "Say which mark is the decimal one, with --decimal . or --decimal ,"
    )
