"""Signs that a table of clients by labels is something else: that its rows are people, or a column is no count."""

import logging
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.cells import HEAD, Row
from tracekit_formats.classes import missing_labels
from tracekit_formats.columns import Floats, identifies_rows, is_whole
from tracekit_formats.counts import Block
from tracekit_formats.names import (
    are_serial,
    counts_samples,
    folded,
    is_age,
    is_identifier,
    is_measure,
    is_private,
    is_total,
    mentions_setting,
    named_alike,
    names_samples,
    role_of,
    splits_in,
)
from tracekit_formats.sheets import Sheet

log = logging.getLogger("tracekit")
FOR_SAMPLES = "If each row is a sample, name its labels with --label-column, or pass --label-column none."
_RECORD_NUMBER = re.compile(r"[^\W\d].*[0-9]{3}|[0-9.]{12}")
FOR_CLIENTS = (
    "Name the clients' column with --client-column{}, or pass --client-column none if all rows are one client's."
)


def refuse_samples(
    sheet: Sheet, rows: Sequence[Row], key: int | None, words: Sequence[int], numbers: Sequence[int]
) -> None:
    """Refuse a table whose rows could be samples as well as clients. `words` and `numbers` are its other columns."""
    kept, head = sheet.kept(), rows[: 10 * HEAD]
    words = [column for column in words if column not in kept and role_of(sheet.titles[column]) != "optimizer"]
    if key is not None and not sheet.options.client_column and role_of(sheet.titles[key]) != "client":
        names = [row.cells[key] for row in head]
        numbered = are_serial(names) and all(_RECORD_NUMBER.search(name) for name in names)
        numbered = numbered and role_of(re.sub("[0-9]+", "", names[0])) != "client"
        has_label = any(role_of(sheet.titles[column]) == "label" for column in numbers)
        if words or numbered or has_label or names_samples(sheet.titles[key]):
            raise unnamed_clients(sheet, head, key, sorted([*words, *numbers]))
    # Rows that have names, though the user says that no column holds clients, are hardly clients.
    unowned = sheet.said_none(sheet.options.client_column)
    ids = [column for column, title in enumerate(sheet.titles) if unowned and role_of(title) == "id"]
    for column in [*words, *sorted(set(ids) - kept)]:
        if unowned or not numbers or _identifies_samples(sheet, head, column):
            raise TracekitError(
                f"the column {sheet.titles[column]!r} could be about samples. {FOR_SAMPLES} "
                "If it is about clients, name it with --ignore-column or --keep-column."
            )


def unnamed_clients(sheet: Sheet, head: Sequence[Row], key: int, others: Sequence[int]) -> TracekitError:
    """The refusal of a table whose column `key` may name samples, and one of the `others` their clients."""
    others = [column for column in others if column != key]
    alone = len(others) == 1 and not is_private(sheet.titles[others[0]]) and not is_measure(sheet.titles[others[0]])
    repeats = alone and 2 * len({row.cells[others[0]] for row in head}) <= len(head)
    guess = f", such as {sheet.titles[others[0]]!r}" if repeats and role_of(sheet.titles[others[0]]) is None else ""
    return TracekitError(
        f"the column {sheet.titles[key]!r} could name clients or samples. {FOR_CLIENTS.format(guess)} {FOR_SAMPLES}"
    )


def refuse_turned(sheet: Sheet, ids: Sequence[str], labels: Sequence[int]) -> None:
    """Where no name tells which way round a table is, more labels than clients is a sign that its rows are labels."""
    titles = [sheet.titles[column] for column in labels]
    if named_alike(ids[0], ids) or named_alike(titles[0], titles) or any(title.isdecimal() for title in titles):
        return
    if len(titles) > len(ids) and len(labels) == sum(not is_total(title) for title in sheet.titles[1:]):
        raise TracekitError(
            f"its clients could be the rows ({listed(ids, 3)}) or the columns ({listed(titles, 3)}). "
            f"For the rows, pass --client-column {sheet.typed(0)}. "
            f"For the columns, pass --label-column {sheet.typed(0)}."
        )
    log.info(
        "Its rows are taken for clients (%s). If they are labels, pass --label-column %s.",
        listed(ids, 3),
        sheet.typed(0),
    )


def _identifies_samples(sheet: Sheet, rows: Sequence[Row], column: int) -> bool:
    title = folded(sheet.titles[column])
    if role_of(title.partition(" ")[0]) == "client":
        return False
    if names_samples(title) and " " not in title:
        return True
    return identifies_rows(sheet, rows, column)


def refuse_doubtful_labels(sheet: Sheet, block: Block, *, added_up: bool, beside_text: bool) -> None:
    """Refuse the first column that does not look like one label's counts, unless the user has vouched for it."""
    titles, kept = [sheet.titles[column] for column in block.columns], sheet.kept()
    unvouched = [title for column, title in zip(block.columns, titles, strict=True) if column not in kept]
    _refuse_splits(unvouched)
    if len(unvouched) == len(titles) > 1 and all(map(counts_samples, titles)):
        raise TracekitError(
            f"the columns {listed(titles, 5)} are sizes, not labels. Name the one that counts samples with "
            "--count-column, and the others with --ignore-column."
        )
    if len(unvouched) == len(titles) == 1 and not added_up and (block.cells[:, 0] <= block.volumes).all():
        name = sheet.typed(block.columns[0])
        raise TracekitError(
            f"the column {titles[0]!r} would be the only label. With --keep-column {name}, the rest of each total gets "
            f"the label {'not ' + titles[0]!r}. If it is no label, pass --ignore-column {name}."
        )
    if not added_up and (place := _second_breakdown(block.cells[:HEAD], titles)) and block.columns[place] not in kept:
        first, second = (
            " ".join(f"--ignore-column {sheet.typed(column)}" for column in columns)
            for columns in (block.columns[:place], block.columns[place:])
        )
        raise TracekitError(
            f"the columns from {titles[place]!r} on add up to the same as those before, so samples would count twice. "
            f"Pass {first}, or else {second}. "
            f"If all are labels, pass --keep-column {sheet.typed(block.columns[place])}."
        )
    for place, doubt in _doubts(block, titles, added_up=added_up, beside_text=beside_text):
        if block.columns[place] not in kept:
            hint = f" {FOR_SAMPLES}" if beside_text or is_private(titles[place]) else ""
            raise TracekitError(
                f"the column {titles[place]!r} {doubt}. Leave it out with --ignore-column. If it does count samples, "
                f"name it with --keep-column for one label, or with --count-column for all.{hint}"
            )
    if not added_up and (unsure := [title for title in unvouched[:HEAD] if not named_alike(title, titles)]):
        log.info("These columns are taken for labels: %s. --ignore-column leaves one out.", listed(unsure, 30))


def _refuse_splits(titles: Sequence[str]) -> None:
    """`train` alone may be a vehicle."""
    named = [title for title in titles if splits_in(title)]
    if len({split for title in named for split in splits_in(title)}) > 1:
        raise TracekitError(
            f"the columns {named[0]!r} and {named[-1]!r} are splits, not labels. Call the training total `volume` and "
            "the evaluation one `eval_volume`, or leave out one split with --ignore-column."
        )


def _doubts(block: Block, titles: Sequence[str], *, added_up: bool, beside_text: bool) -> Iterator[tuple[int, str]]:
    missing = missing_labels(titles)
    counting = [bool(re.match(r"(?:n|nb|num|number|no of) .|.* (?:size|count)$", folded(title))) for title in titles]
    for place, title in enumerate(titles):
        if title in missing and title.lower() not in ("none", "-"):
            yield place, "could hold the samples that have no label"
        if is_total(title):
            yield place, "looks like a total, but is not the sum of the others"
        if mentions_setting(title):
            yield place, "is hardly a label (settings are called `batch_size` and `epochs`)"
        if added_up:
            continue
        if is_age(title) or is_identifier(title) or is_measure(title):
            yield place, "is hardly a label"
        if counting[place] and 2 * sum(counting) < len(titles):
            yield place, "is named unlike the labels, and is not their sum"
    cells = block.cells[block.known]
    if added_up or not len(cells) or not is_whole(cells).all():
        return
    if len(titles) == 1 and (len(cells) > 1 or beside_text):
        yield 0, "would be the only label"
    stems = [re.sub("[0-9]+", "", title) for title in titles]
    series = {stem for stem, count in Counter(stems).items() if count > 1}
    family, members = Counter(stems).most_common(1)[0]
    is_family = 3 * members >= 2 * len(titles) and members > (1 if not family or role_of(family) == "label" else 2)
    sums, like_years = cells.sum(1), cells.min() >= 1500 and cells.max() <= 2500
    for place, column in enumerate(block.columns):
        if stems[place] in series:
            continue
        if any(re.fullmatch("0[0-9]+", row.cells[column]) for row in block.rows[:HEAD]):
            yield place, "has numbers with zeros in front, as codes do"
        values = cells[:, place]
        if not like_years and _are_years(values):
            yield place, "looks like years"
        if is_family:
            yield place, f"is named unlike the labels, such as {titles[stems.index(family)]!r}"
        if doubt := _unlike_counts(values, sums - values, len(titles) - 1) or _unlike_others(cells[:HEAD], place):
            yield place, doubt
    yield from _subtotals(cells, [stem in series for stem in stems])


def _are_years(values: Floats) -> bool:
    """A few may be unknown, and so 0."""
    given = values[values > 0]
    return 2 * len(given) > len(values) and bool(((given >= 1800) & (given <= 2050)).all())


def _unlike_counts(values: Floats, rest: Floats, others: int) -> str | None:
    """`rest` is what the `others` columns add up to in each row."""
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
    fixed_width = digits == len(str(int(values.max())))
    limit = 100 if others == 1 or not fixed_width else 10 if digits == 4 else 3
    if np.median(values / np.maximum(rest, 1)) > limit:
        return "dwarfs the others, as a postcode or another code would"
    return None


def _unlike_others(cells: Floats, place: int) -> str | None:
    """How the column at `place` stands out, where the others vary from client to client as labels do."""
    if len(cells) < 3 or not 2 < cells.shape[1] <= HEAD or not cells[:, place].all():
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


def _second_breakdown(cells: Floats, titles: Sequence[str]) -> int | None:
    """Where columns start that add up to the same as those before them."""
    if len(titles) > HEAD or all(named_alike(title, titles) for title in titles):
        return None
    for place in range(1, len(titles)):
        left, right = cells[:, :place], cells[:, place:]
        halved = np.array_equal(left.sum(1), right.sum(1)) and _real_sums(left) and _real_sums(right)
        if halved and not set(left.flat) <= set(right.flat):
            return place
    return None


def _subtotals(cells: Floats, in_series: Sequence[bool]) -> Iterator[tuple[int, str]]:
    """Columns that count some samples again: the sum of their neighbours."""
    if all(in_series) or cells.shape[1] > HEAD:
        return
    cells = cells[:HEAD]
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
