"""Rows and columns that sum up the others, and would count their samples twice."""

from collections.abc import Iterable, Sequence

import numpy as np

from tracekit.errors import TracekitError
from tracekit_formats.cells import Row
from tracekit_formats.columns import Floats, numbers_in
from tracekit_formats.names import counts_samples, folded, is_statistic, is_total, mentions_total, named_alike
from tracekit_formats.sheets import Sheet


def summary_rows(rows: Sequence[Row], key: int) -> tuple[list[Row], list[Row]]:
    """The rows whose names, in the column `key`, make them totals; and those that are means, maxima and the like."""
    totals = [row for row in rows if is_total(row.cells[key]) or (not row.cells[key] and row is rows[-1])]
    statistics = [row for row in rows if is_statistic(row.cells[key])]
    # Max and Min are also people. As statistics, they only repeat what other rows hold.
    if all(folded(row.cells[key]) in ("min", "max") for row in statistics):
        statistics = [row for row in statistics if _repeats(row, rows, key)]
    return totals, statistics


def _repeats(row: Row, rows: Sequence[Row], key: int) -> bool:
    filled = [column for column, cell in enumerate(row.cells) if cell and column != key]
    return all(any(other.cells[column] == row.cells[column] for other in rows if other is not row) for column in filled)


def sum_among(lines: Floats, names: Sequence[str], places: Iterable[int]) -> tuple[int | None, bool]:
    """Which of the `lines` at these `places` is the sum of the others, and whether that can hardly be chance.

    By design, one client may hold just what some others do. It is then named like them, or the sums are trivial.
    """
    totals = lines.sum(0)
    for place in places if len(lines) > 1 else ():
        if not lines[place].any() or not np.array_equal(2 * lines[place], totals):
            continue
        if mentions_total(names[place]) or (len(lines) > 2 and counts_samples(names[place])):
            return place, True
        real_sums = np.unique(lines[place][np.count_nonzero(lines, axis=0) > 2])
        if real_sums.size and not named_alike(names[place], names):
            return place, real_sums.size > 1
    return None, False


def check_totals(sheet: Sheet, totals: Sequence[Row], columns: Sequence[int], samples: int) -> None:
    """A totals row that disagrees means that rows are missing, or that it is a client with an unlucky name."""
    if not totals or not columns or sheet.options.where:
        return
    if any(row.cells[column].startswith("=") for row in totals for column in columns):
        return
    values, given = numbers_in(sheet, totals, columns, counts=True)
    stated = np.nansum(values, axis=1)
    # There is a grand total, or the subtotals add up to it.
    if given.all() and samples not in (*stated, stated.sum()):
        raise TracekitError(
            f"line {totals[-1].line} looks like the totals, but has {stated[-1]:,.0f} samples where the other rows "
            f"have {samples:,}. Correct or remove it or, if it is a client, rename it."
        )
