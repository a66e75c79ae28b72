"""The columns that a table of clients has for labels: whether each is one, and their counts or shares as counts."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.label_counts import missing_labels
from tracekit_formats.names import (
    folded,
    in_series,
    is_private,
    is_size_title,
    is_total,
    is_trait,
    mentions_total,
    role_of,
    splits_in,
    without_digits,
)
from tracekit_formats.sheet import IF_SAMPLES, Floats, Row, Sheet, is_whole

log = logging.getLogger("tracekit")
_MOST = 100
"""The slower checks look at this many rows, and skip tables with more columns."""
_SLACK = 0.05
"""How far from the whole a row's rounded shares may add up."""


class LabelCells(NamedTuple):
    """The cells of `rows` in the labels' `columns`, with 0 for empty ones."""

    rows: Sequence[Row]
    columns: Sequence[int]
    cells: Floats
    known: NDArray[np.bool_]
    """Which rows have any cell filled."""
    volumes: Floats
    """Each row's stated total, or NaN."""

    def adds_up(self) -> bool:
        return np.array_equal(self.cells.sum(1), self.volumes)


def check_labels(sheet: Sheet, block: LabelCells, *, added_up: bool, beside_text: bool) -> None:
    """Refuse the first column that does not look like one label's counts, unless --keep-column names it.

    Columns that have `added_up` to a total are counts whatever their values look like, so only their titles matter.
    """
    titles = [sheet.titles[column] for column in block.columns]
    unsure = [sheet.titles[column] for column in block.columns if column not in sheet.kept]
    # `train` alone may be a vehicle.
    splits = list(filter(splits_in, unsure))
    if len({split for title in splits for split in splits_in(title)}) > 1:
        raise TracekitError(
            f"the columns {splits[0]!r} and {splits[-1]!r} are splits, not labels. Call the training total `volume` "
            "and the evaluation one `eval_volume`, or leave out one split with --ignore-column."
        )
    if len(unsure) == len(titles) > 1 and all(map(is_size_title, titles)):
        raise TracekitError(
            f"the columns {listed(titles, 5)} are sizes, not labels. Name the one that counts samples with "
            "--count-column, and the others with --ignore-column."
        )
    if len(unsure) == len(titles) == 1 and not added_up and (block.cells[:, 0] <= block.volumes).all():
        name = sheet.typed(block.columns[0])
        raise TracekitError(
            f"the column {titles[0]!r} would be the only label. With --keep-column {name}, the rest of each total gets "
            f"the label {'not ' + titles[0]!r}. If it is no label, pass --ignore-column {name}."
        )
    place = None if added_up else _second_breakdown(block.cells[:_MOST], titles)
    if place and block.columns[place] not in sheet.kept:
        flags = [f"--ignore-column {sheet.typed(column)}" for column in block.columns]
        raise TracekitError(
            f"the columns from {titles[place]!r} on add up to the same as those before, so samples would count twice. "
            f"Pass {' '.join(flags[:place])}, or else {' '.join(flags[place:])}. "
            f"If all are labels, pass --keep-column {sheet.typed(block.columns[place])}."
        )

    def refuse(doubts: Iterable[tuple[int, str]]) -> None:
        for place, doubt in doubts:
            if block.columns[place] not in sheet.kept:
                hint = f" {IF_SAMPLES}" if beside_text or is_private(titles[place]) else ""
                raise TracekitError(
                    f"the column {titles[place]!r} {doubt}. Leave it out with --ignore-column. If it does count "
                    f"samples, name it with --keep-column for one label, or with --count-column for all.{hint}"
                )

    refuse(_odd_titles(titles, added_up=added_up))
    if not added_up:
        refuse(_odd_values(block, titles, beside_text=beside_text))
        if taken := [title for title in unsure[:_MOST] if not in_series(title, titles)]:
            log.info("These columns are taken for labels: %s. --ignore-column leaves one out.", listed(taken, 30))


def _odd_titles(titles: Sequence[str], *, added_up: bool) -> Iterator[tuple[int, str]]:
    """The places of the titles that are unlike a label's, each with the reason."""
    missing = missing_labels(titles)
    counting = [bool(re.match(r"(?:n|nb|num|number|no of) .|.* (?:size|count)$", folded(title))) for title in titles]
    for place, title in enumerate(titles):
        if title in missing and title.lower() not in ("none", "-"):
            yield place, "could hold the samples that have no label"
        if is_total(title):
            yield place, "looks like a total, but is not the sum of the others"
        if re.search(r"\b(?:batch|batches|batchsize|epochs?)\b", folded(title)):
            yield place, "is hardly a label (settings are called `batch_size` and `epochs`)"
        if not added_up and is_trait(title):
            yield place, "is hardly a label"
        if not added_up and counting[place] and 2 * sum(counting) < len(titles):
            yield place, "is named unlike the labels, and is not their sum"


def _odd_values(block: LabelCells, titles: Sequence[str], *, beside_text: bool) -> Iterator[tuple[int, str]]:
    """The places of the columns whose whole numbers are unlike counts, each with the reason."""
    cells = block.cells[block.known]
    if not len(cells) or not is_whole(cells).all():
        return
    if len(titles) == 1 and (len(cells) > 1 or beside_text):
        yield 0, "would be the only label"
    # A title such as `class3` belongs to a series, and needs no checking. A series of most titles is the labels.
    stems = list(map(without_digits, titles))
    lengths = Counter(stems)
    series, length = lengths.most_common(1)[0]
    are_labels = 3 * length >= 2 * len(titles) and length > (1 if not series or role_of(series) == "label" else 2)
    sums = cells.sum(1)
    all_like_years = cells.min() >= 1500 and cells.max() <= 2500
    for place, column in enumerate(block.columns):
        if lengths[stems[place]] > 1:
            continue
        if any(re.fullmatch("0[0-9]+", row.cells[column]) for row in block.rows[:_MOST]):
            yield place, "has numbers with zeros in front, as codes do"
        values = cells[:, place]
        if not all_like_years and _are_years(values):
            yield place, "looks like years"
        if are_labels:
            yield place, f"is named unlike the labels, such as {titles[stems.index(series)]!r}"
        if doubt := _unlike_counts(values, sums - values, len(titles) - 1) or _unlike_others(cells[:_MOST], place):
            yield place, doubt
    if 1 in lengths.values() and len(titles) <= _MOST:
        yield from _subtotals(cells[:_MOST])


def _are_years(values: Floats) -> bool:
    """Whether these are years, of which a few may be unknown, and so 0."""
    given = values[values > 0]
    return 2 * len(given) > len(values) and bool(((given >= 1800) & (given <= 2050)).all())


def _unlike_counts(values: Floats, rest: Floats, others: int) -> str | None:
    """What a column's `values` look like, if not counts. `rest` is what the `others` columns add up to in each row."""
    if not others:
        return None
    if len(values) > (2 if values[0] > 100 else 3) and (np.diff(values) == 1).all():
        return "numbers the rows"
    if len(values) > 3 and values.max() == 1 and 3 * values.sum() >= len(values) and np.median(rest) >= 50:
        return "looks like yes or no"
    if others > 1 and (np.abs(rest - 100) <= others / 2).all() and values.min() > 0 and np.ptp(values) > 100:
        return "stands beside what could be percentages"
    given = values > 0
    values, rest = values[given], rest[given]
    if 2 * len(values) <= len(given) or values.min() < 1000:
        return None
    # A code has the same number of digits everywhere, and no bearing on a client's size. A common label has one.
    if len(values) > 1 and np.ptp(values + rest) <= 1:
        return None
    if len(values) > 4 and np.ptp(values) and np.ptp(rest) and np.corrcoef(values, rest)[0, 1] > 0.9:
        return None
    digits = len(str(int(values.min())))
    limit = 100
    if others > 1 and digits == len(str(int(values.max()))):
        limit = 10 if digits == 4 else 3
    if np.median(values / np.maximum(rest, 1)) > limit:
        return "dwarfs the others, as a postcode or another code would"
    return None


def _unlike_others(cells: Floats, place: int) -> str | None:
    """How the column at `place` stands out, where the others vary from client to client as labels do."""
    if len(cells) < 3 or not 2 < cells.shape[1] <= _MOST or not cells[:, place].all():
        return None
    values, others = cells[:, place], np.delete(cells, place, axis=1)
    rest = others.sum(1)
    if not np.ptp(values) and np.ptp(others, axis=0).all():
        return "is the same for every client, as a setting would be"
    if np.median(rest) >= 50 and np.array_equal(np.sort(values), np.arange(len(values)) + 1):
        return "ranks the rows"
    if np.median(rest) >= 50 and values.max() < 10 <= np.median(others, axis=0).min():
        return "is far smaller than the others, and never 0, as a grade or a number of devices would be"
    if (np.abs(values - rest) <= 0.15 * rest).all() and np.ptp(others / rest[:, None], axis=0).max() > 0.2:
        return "is close to the sum of the others"
    return None


# Sums, which would count samples twice


def without_sum_column(sheet: Sheet, block: LabelCells) -> LabelCells:
    """Leave out a column that is the sum of the others, whatever it is called."""
    titles = [sheet.titles[column] for column in block.columns]
    places = [place for place, column in enumerate(block.columns) if column not in sheet.kept]
    place, sure = sum_among(block.cells.T, titles, places)
    if place is None or block.adds_up():
        return block
    if not sure:
        raise TracekitError(
            f"the column {titles[place]!r} is the sum of the others. "
            "Name it with --count-column if it is the total, or with --keep-column if it is a label."
        )
    log.info("Took the column %r, which is the sum of the others, for the total.", titles[place])
    columns = [*block.columns[:place], *block.columns[place + 1 :]]
    return block._replace(columns=columns, cells=np.delete(block.cells, place, axis=1))


def sum_among(lines: Floats, names: Sequence[str], places: Iterable[int]) -> tuple[int | None, bool]:
    """Which of the `lines` at these `places` is the sum of the others, and whether that can hardly be chance.

    By design, one client may hold just what some others do. It is then named like them, or the sums are trivial.
    """
    totals = lines.sum(0)
    for place in places if len(lines) > 1 else ():
        if not lines[place].any() or not np.array_equal(2 * lines[place], totals):
            continue
        if mentions_total(names[place]) or (len(lines) > 2 and is_size_title(names[place])):
            return place, True
        real_sums = np.unique(lines[place][np.count_nonzero(lines, axis=0) > 2])
        if real_sums.size and not in_series(names[place], names):
            return place, real_sums.size > 1
    return None, False


def _second_breakdown(cells: Floats, titles: Sequence[str]) -> int | None:
    """Where columns start that add up to the same as those before them."""
    if len(titles) > _MOST or all(in_series(title, titles) for title in titles):
        return None
    for place in range(1, len(titles)):
        left, right = cells[:, :place], cells[:, place:]
        halved = np.array_equal(left.sum(1), right.sum(1)) and _real_sums(left) and _real_sums(right)
        if halved and not set(left.flat) <= set(right.flat):
            return place
    return None


def _subtotals(cells: Floats) -> Iterator[tuple[int, str]]:
    """The places of the columns that are the sum of their neighbours, each with the reason."""
    ends = np.pad(cells.cumsum(1), ((0, 0), (1, 0)))
    for place in range(cells.shape[1]):
        column = cells[:, [place]]
        for stop in np.flatnonzero((ends - ends[:, [place + 1]] == column).all(0)):
            if _real_sums(cells[:, place + 1 : stop]):
                yield place, "is the sum of some of the columns after it, so it or the rest are not labels"
        for start in np.flatnonzero((ends[:, [place]] - ends == column).all(0)):
            if _real_sums(cells[:, start:place]):
                yield place, "is the sum of some of the columns before it, so it or the rest are not labels"


def _real_sums(cells: Floats) -> bool:
    """Whether the rows have several different sums of more than one number, which chance does not match."""
    return len(np.unique(cells.sum(1)[np.count_nonzero(cells, axis=1) > 1])) > 1


# Counts and shares


def as_counts(sheet: Sheet, block: LabelCells, volume: int | None) -> Floats:
    """The block's counts, or its shares turned into counts, which agree with the totals in the column `volume`."""
    rows, columns, cells, known, volumes = block
    sheet.require(rows, columns, np.isfinite(cells) & (cells >= 0), "is neither a count nor a share")
    sums = cells.sum(1)
    percent = _has_percent_signs(sheet, block)
    whole = 100 if not percent and sums.any() and np.median(sums[sums > 0]) > 10 else 1
    blank = ~known | ((sums == 0) & (volumes == 0))
    fits = blank | (np.abs(sums / whole - 1) <= _SLACK)
    if not percent and is_whole(cells).all():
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
        sheet.require(rows, columns, is_whole(cells), problem)
    if not fits.all():
        first = int(fits.argmin())
        share = sums[first] / whole
        raise TracekitError(f"the shares on line {rows[first].line} add up to {100 * share:g}%, not to 100%.")
    unsized = known & np.isnan(volumes)
    if unsized.any():
        line = rows[int(unsized.argmax())].line
        raise TracekitError(f"line {line} has shares and no total. Add a column `total` of sample counts.")
    if volume is not None and (volumes[~blank] == whole).all() and percent == ("%" in rows[0].cells[volume]):
        raise TracekitError(
            f"the column {sheet.titles[volume]!r} is the sum of the shares. Put each client's number of samples there."
        )
    log.info("Turned label shares into counts that add up to each client's total.")
    # SciPy is slow to import, and only shares need it.
    from scipy.sparse import csr_array

    from tracekit.planning.rounding import largest_remainder

    totals = np.where(known, volumes, 0).astype(np.int64)
    return largest_remainder(csr_array(cells), totals, np.zeros(len(totals))).toarray()


def _has_percent_signs(sheet: Sheet, block: LabelCells) -> bool:
    marked = np.array([any("%" in row.cells[column] for row in block.rows[:20]) for column in block.columns])
    plain = ~marked & block.cells[:20].any(0)
    if marked.any() and plain.any():
        one, other = (sheet.titles[block.columns[int(kind.argmax())]] for kind in (marked, plain))
        raise TracekitError(
            f"the column {one!r} has percentages, and {other!r} has none. Leave out one kind with --ignore-column."
        )
    return bool(marked.any())
