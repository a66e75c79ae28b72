"""From a table's cells, which hold counts or shares, to label counts."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.cells import Row
from tracekit_formats.columns import Floats, is_whole, require
from tracekit_formats.matrices import scaled_to
from tracekit_formats.sheets import Sheet

log = logging.getLogger("tracekit")
_SLACK = 0.05
"""How far from the whole a row's rounded shares may add up."""


class Block(NamedTuple):
    """The cells of `rows` in the labels' `columns`, with 0 for empty ones."""

    rows: Sequence[Row]
    columns: Sequence[int]
    cells: Floats
    known: NDArray[np.bool_]
    """Which rows have any cell filled."""
    volumes: Floats
    """Each row's stated total, or NaN."""


def as_counts(sheet: Sheet, block: Block, volume: int | None) -> Floats:
    """The block's counts, which agree with the totals in the column `volume`."""
    rows, columns, cells, known, volumes = block
    require(sheet, rows, columns, np.isfinite(cells) & (cells >= 0), "is neither a count nor a share")
    sums, exact, percent = cells.sum(1), is_whole(cells), _in_percent(sheet, block)
    whole = 100 if not percent and np.median(sums[sums > 0] if sums.any() else [0]) > 10 else 1
    blank = ~known | ((sums == 0) & (volumes == 0))
    fits = blank | (np.abs(sums / whole - 1) <= _SLACK)
    if not percent and exact.all():
        compared = known & ~np.isnan(volumes)
        wrong = np.flatnonzero(compared & (sums != volumes))
        if not wrong.size:
            return cells
        # Whole percentages look like counts. They miss most totals, and miss 100 only by their rounding.
        rounded = fits & (blank | (np.abs(sums - whole) <= len(columns) / 2))
        if len(columns) < 2 or not rounded.all() or 2 * wrong.size <= compared.sum():
            extra = np.flatnonzero((cells == (sums - volumes)[:, None])[compared].all(0))
            fix = (
                f"The columns taken for labels are {listed([sheet.titles[column] for column in columns], 12)}; "
                "leave out any that is not one with --ignore-column."
            )
            if extra.size:
                fix = f"They add up with --ignore-column {sheet.typed(columns[extra[0]])}."
            raise TracekitError(
                f"the counts on line {rows[wrong[0]].line} add up to {sums[wrong[0]]:,.0f}, but its total is "
                f"{volumes[wrong[0]]:,.0f}, under {sheet.titles[volume or 0]!r} (rename it if it is a label). {fix}"
            )
    elif not percent and fits.mean() < 0.5:
        problem = (
            "is not a count, and the rows do not add up as shares would. Leave the column out with --ignore-column "
            "or, beside shares, name the totals with --count-column. For metrics, add a column `round`"
        )
        require(sheet, rows, columns, exact, problem)
    if (wrong := np.flatnonzero(~fits)).size:
        share = sums[wrong[0]] / whole
        raise TracekitError(f"the shares on line {rows[wrong[0]].line} add up to {100 * share:g}%, not to 100%.")
    if (wrong := np.flatnonzero(known & np.isnan(volumes))).size:
        raise TracekitError(
            f"line {rows[wrong[0]].line} has shares and no total. Add a column `total` of sample counts."
        )
    if volume is not None and (volumes[~blank] == whole).all() and percent == ("%" in rows[0].cells[volume]):
        raise TracekitError(
            f"the column {sheet.titles[volume]!r} is the sum of the shares. Put each client's number of samples there."
        )
    log.info("Turned label shares into counts that add up to each client's total.")
    return scaled_to(cells, np.where(known, volumes, 0))


def _in_percent(sheet: Sheet, block: Block) -> bool:
    marked = np.array([any("%" in row.cells[column] for row in block.rows[:20]) for column in block.columns])
    if marked.any() and (plain := np.flatnonzero(~marked & block.cells[:20].any(0))).size:
        one, other = (sheet.titles[block.columns[place]] for place in (int(marked.argmax()), int(plain[0])))
        raise TracekitError(
            f"the column {one!r} has percentages, and {other!r} has none. Leave out one kind with --ignore-column."
        )
    return bool(marked.any())
