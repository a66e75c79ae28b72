"""Tables with a row for each client and a column for each label or setting.

This module finds the clients, leaves out the rows that sum them up, and tells the columns apart. The columns that are
left for labels are checked and counted in `label_columns`.
"""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.label_columns import LabelCells, as_counts, check_labels, sum_among, without_sum_column
from tracekit_formats.label_counts import counts_by_row
from tracekit_formats.names import (
    are_client_names,
    are_serial,
    folded,
    in_series,
    is_sample_title,
    is_size_title,
    is_statistic,
    is_total,
    is_trait,
    label_in,
    refuse_case_twins,
    role_of,
    without_digits,
)
from tracekit_formats.options import Document
from tracekit_formats.sheet import (
    HEAD,
    IF_SAMPLES,
    NAME_CLIENTS,
    Row,
    Sheet,
    check_totals,
    distinct,
    holds_text,
    identifies_rows,
    is_number,
    is_row_number,
    is_whole,
    require_rows,
    setting_values,
)

log = logging.getLogger("tracekit")
_SETTINGS = ("batch_size", "epochs", "volume", "distinct_labels", "eval_volume", "learning_rate", "accumulation")
_RECORD_NUMBER = re.compile(r"[^\W\d].*[0-9]{3}|[0-9.]{12}")
_FOR_REPEATED_CLIENT = (
    "If each row is a sample, name the clients' column with --client-column and its labels with --label-column. "
    "Else choose rows with --where."
)


def read_client_table(sheet: Sheet) -> Document:
    sheet, rows = _upright(sheet)
    key = _id_column(sheet, rows)
    totals, statistics = ([], []) if key is None else _summary_rows(rows, key)
    summaries = {row.line for row in (*totals, *statistics)}
    rows = [row for row in rows if row.line not in summaries]
    ids = [str(number) if key is None else row.cells[key] for number, row in enumerate(rows)]
    _check_names(sheet, "client", ids, "line", [row.line for row in rows])

    settings, words, labels = _columns(sheet, rows, key)
    _refuse_samples(sheet, rows[:HEAD], key, words, [*labels, *settings.values()])
    clients: list[Document] = [{"id": name} for name in ids]
    stated = _read_numbers(sheet, rows, clients, settings, labels)
    block = without_sum_column(sheet, stated)
    added_up = block is not stated or block.adds_up()
    block, clients = _without_sum_row(block, clients)
    volume = settings.get("volume")
    if labels:
        if key == 0 and ids and sheet.client_column() is None and not are_client_names(ids):
            _refuse_turned(sheet, ids, labels)
        check_labels(sheet, block, added_up=added_up, beside_text=bool(words))
        _add_counts(sheet, block, clients, volume)
        labels = [column for column, held in zip(block.columns, block.cells.sum(0), strict=True) if held]
    _add_text(sheet, block.rows, words, clients)
    samples = sum(client.get("volume") or 0 for client in clients)
    check_totals(sheet, totals, labels if volume is None else [volume], samples)
    if summaries:
        log.info("Left out the summary on line %s.", listed([str(line) for line in sorted(summaries)], 5))
    return {"clients": clients}


# Which rows are clients


def _upright(sheet: Sheet) -> tuple[Sheet, list[Row]]:
    """The table with a row for each client, turned round if its titles show that it has a column for each."""
    rows = list(sheet.rows)
    require_rows(rows)
    if not sheet.titles:
        raise TracekitError("it has no column of clients or counts.")
    if sheet.options.client_column is not None or sheet.client_column() is not None:
        return sheet, rows
    turned = are_client_names(sheet.titles[1:]) and not are_client_names(row.cells[0] for row in rows)
    if not (turned or sheet.options.label_column or role_of(sheet.titles[0]) == "label"):
        return sheet, rows
    titles, *cells = map(list, zip(sheet.titles, *(row.cells for row in rows), strict=True))
    log.info("Its rows are labels, so its columns are taken for the clients, and count as lines 1, 2 and so on.")
    return replace(sheet, titles=["client", *titles[1:]]), [Row(line, row) for line, row in enumerate(cells, 1)]


def _refuse_turned(sheet: Sheet, ids: Sequence[str], labels: Sequence[int]) -> None:
    """Refuse a table with more labels than clients, if no name tells which way round it is."""
    titles = [sheet.titles[column] for column in labels]
    if in_series(ids[0], ids) or in_series(titles[0], titles) or any(title.isdecimal() for title in titles):
        return
    rows, first = listed(ids, 3), sheet.typed(0)
    if len(titles) > len(ids) and len(labels) == sum(not is_total(title) for title in sheet.titles[1:]):
        raise TracekitError(
            f"its clients could be the rows ({rows}) or the columns ({listed(titles, 3)}). "
            f"For the rows, pass --client-column {first}. For the columns, pass --label-column {first}."
        )
    log.info("Its rows are taken for clients (%s). If they are labels, pass --label-column %s.", rows, first)


def _id_column(sheet: Sheet, rows: Sequence[Row]) -> int | None:
    """The column of ids, or None if the rows are to be numbered. A first column of text or of codes is one."""
    found = sheet.client_column()
    if found is not None or sheet.options.client_column:
        return found
    title, cells = sheet.titles[0], filter(None, (row.cells[0] for row in rows))
    if not title or any(not is_number(cell) or re.match("0[0-9]", cell) for cell in cells):
        return 0
    stems = {re.sub("[0-9]+$", "", each) for each in sheet.titles if role_of(each) is None}
    if role_of(title) in _SETTINGS or (len(stems) == 1 and title[-1].isdigit()):
        return None
    raise TracekitError(
        f"the first column, {title!r}, could hold ids or counts. Name the ids' column with --client-column, "
        "or pass --client-column none to number the rows. If each row is a round, call that column `round`."
    )


def _refuse_samples(sheet: Sheet, head: Sequence[Row], key: int | None, words: list[int], numbers: list[int]) -> None:
    """Refuse a table whose rows could be samples as well as clients. `words` and `numbers` are its other columns."""
    kept = sheet.kept
    words = [column for column in words if column not in kept and role_of(sheet.titles[column]) != "optimizer"]
    if key is not None and not sheet.options.client_column and role_of(sheet.titles[key]) != "client":
        has_label = any(role_of(sheet.titles[column]) == "label" for column in numbers)
        if words or has_label or is_sample_title(sheet.titles[key]) or _are_records([row.cells[key] for row in head]):
            raise unnamed_clients(sheet, head, key, sorted([*words, *numbers]))
    # Rows that have names, though the user says that no column holds clients, are hardly clients.
    unowned = sheet.said_none(sheet.options.client_column)
    if unowned:
        words += [column for column, title in enumerate(sheet.titles) if role_of(title) == "id" and column not in kept]
    for column in words:
        if unowned or not numbers or _identifies_samples(sheet, head, column):
            raise TracekitError(
                f"the column {sheet.titles[column]!r} could be about samples. {IF_SAMPLES} "
                "If it is about clients, name it with --ignore-column or --keep-column."
            )


def _are_records(names: Sequence[str]) -> bool:
    """Whether these are numbered as records are: `P001` is, and `site001` is not."""
    return (
        are_serial(names) and all(map(_RECORD_NUMBER.search, names)) and role_of(without_digits(names[0])) != "client"
    )


def _identifies_samples(sheet: Sheet, rows: Sequence[Row], column: int) -> bool:
    title = folded(sheet.titles[column])
    if role_of(title.partition(" ")[0]) == "client":
        return False
    return (is_sample_title(title) and " " not in title) or identifies_rows(sheet, rows, column)


def unnamed_clients(sheet: Sheet, head: Sequence[Row], key: int, others: Sequence[int]) -> TracekitError:
    """The refusal of a table whose column `key` may name samples, and one of the `others` their clients."""
    others = [column for column in others if column != key]
    guess = ""
    if len(others) == 1 and 2 * distinct(head, others[0]) <= len(head):
        title = sheet.titles[others[0]]
        if role_of(title) is None and not is_trait(title):
            guess = f", such as {title!r}"
    return TracekitError(
        f"the column {sheet.titles[key]!r} could name clients or samples. {NAME_CLIENTS.format(guess)} {IF_SAMPLES}"
    )


def _summary_rows(rows: Sequence[Row], key: int) -> tuple[list[Row], list[Row]]:
    """The rows whose names, in the column `key`, make them totals; and those that are means, maxima and the like."""
    totals = [row for row in rows if is_total(row.cells[key]) or (not row.cells[key] and row is rows[-1])]
    statistics = [row for row in rows if is_statistic(row.cells[key])]
    # Max and Min are also people. As statistics, they only repeat what other rows hold.
    if all(folded(row.cells[key]) in ("min", "max") for row in statistics):
        statistics = [row for row in statistics if _only_repeats(row, rows, key)]
    return totals, statistics


def _only_repeats(row: Row, rows: Sequence[Row], key: int) -> bool:
    filled = [column for column, cell in enumerate(row.cells) if cell and column != key]
    return all(any(other.cells[column] == row.cells[column] for other in rows if other is not row) for column in filled)


def _without_sum_row(block: LabelCells, clients: list[Document]) -> tuple[LabelCells, list[Document]]:
    """Leave out a first or last row that is the sum of the others, whatever it is called."""
    rows, columns, cells, known, volumes = block
    # Beside shares, or with no labels, only the volumes add up.
    counts = cells if columns and is_whole(cells).all() else np.nan_to_num(volumes)[:, None]
    place, sure = sum_among(counts, [client["id"] for client in clients], (len(rows) - 1, 0))
    if place is None or (not sure and len(rows) < 4):
        return block, clients
    if not sure:
        raise TracekitError(
            f"line {rows[place].line}, {clients[place]['id']!r}, is the sum of the other rows. "
            "Remove it if it holds the totals. If it is a client, move it between the others."
        )
    log.info("Left out the row %r, which is the sum of the others.", clients[place]["id"])
    rest = slice(None, -1) if place else slice(1, None)
    return LabelCells(rows[rest], columns, cells[rest], known[rest], volumes[rest]), clients[rest]


def _check_names(sheet: Sheet, what: str, names: Sequence[str], unit: str, places: Sequence[int]) -> None:
    """Refuse names that are empty or stand twice. `places` are the numbers of their lines or columns."""
    if "" in names:
        raise TracekitError(f"{unit} {places[names.index('')]} names no {what}. Fill it in or remove it.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        where = listed([f"{unit} {place}" for name, place in zip(names, places, strict=True) if name == twice[0]], 3)
        fix = _FOR_REPEATED_CLIENT if what == "client" else "Rename one."
        raise TracekitError(f"the {what} {twice[0]!r} stands more than once: {where}. {fix}")
    if not sheet.options.case_sensitive:
        refuse_case_twins(f"{what}s", names)


# What the columns give


def _columns(sheet: Sheet, rows: Sequence[Row], key: int | None) -> tuple[dict[str, int], list[int], list[int]]:
    """The columns of settings by role, those of text, and those of labels."""
    total = sheet.options.count_column
    found = {role: sheet.with_role(role) for role in _SETTINGS if not (total and role == "volume")}
    if total:
        found["volume"] = sheet.named(total, "--count-column")
    settings = {role: column for role, column in found.items() if column is not None and column != key}
    words, labels = [], []
    for column, title in enumerate(sheet.titles):
        # An untitled first column beside the ids is a data frame's index.
        unused = not title and not (column and any(row.cells[column] for row in rows))
        if unused or column == key or column in settings.values():
            continue
        if holds_text(rows, column):
            words.append(column)
        elif sheet.filtered(column) and column not in sheet.kept:
            continue
        elif role_of(title) != "id" and not (column < (key or 0) and is_row_number(rows, column)):
            labels.append(column)
    if len(sheet.titles) == 1 and key is not None and sheet.client_column() is None:
        raise TracekitError("it has only one column. Separate its cells with commas, semicolons or tabs.")
    if len(labels) == 1 and "volume" not in settings and is_size_title(sheet.titles[labels[0]]):
        settings["volume"] = labels.pop()
    return settings, words, labels


def _read_numbers(
    sheet: Sheet, rows: Sequence[Row], clients: Sequence[Document], settings: dict[str, int], labels: list[int]
) -> LabelCells:
    """Give the clients their settings, and return the labels' cells. One decimal mark has to fit both."""
    values, given = sheet.numbers(rows, [*labels, *settings.values()])
    for (role, column), numbers in zip(settings.items(), values.T[len(labels) :], strict=True):
        for client, value in zip(clients, setting_values(sheet, rows, role, column, numbers), strict=True):
            client[role] = value
    values, given = values[:, : len(labels)], given[:, : len(labels)]
    known = given.sum(1) > 0
    if labels:
        # An empty cell or a dash means none, but "n/a" beside other counts could mean anything.
        none = np.array([[len(row.cells[column]) <= 1 for column in labels] for row in rows], bool).reshape(given.shape)
        sheet.require(rows, labels, given | none | ~known[:, None], "could be 0 or unknown. Write 0")
    volumes = np.array([client.get("volume") for client in clients], float)
    return LabelCells(rows, labels, np.where(given, values, 0), known, volumes)


def _add_counts(sheet: Sheet, block: LabelCells, clients: Sequence[Document], volume: int | None) -> None:
    """Give the clients their label counts. Beside a single kept label, the rest of each total is its opposite."""
    names = [label_in(sheet.titles[column]) for column in block.columns]
    _check_names(sheet, "label", names, "column", [column + 1 for column in block.columns])
    with_rest = np.column_stack([block.cells[:, 0], block.volumes - block.cells[:, 0]])
    if len(names) == 1 and block.columns[0] in sheet.kept and is_whole(with_rest).all():
        held = counts_by_row(with_rest, [*names, f"not {names[0]}"])
    else:
        held = counts_by_row(as_counts(sheet, block, volume), names)
    for client, counts, known in zip(clients, held, block.known, strict=True):
        if known or client.get("volume") == 0:
            client.update(label_counts=counts, volume=sum(counts.values()))


def _add_text(sheet: Sheet, rows: Sequence[Row], columns: Sequence[int], clients: Sequence[Document]) -> None:
    """Give the clients their optimizer, and the kept columns as custom values. Other text could be about a person."""
    left_out = []
    for column in columns:
        title = sheet.titles[column]
        is_optimizer = role_of(title) == "optimizer"
        if not is_optimizer and column not in sheet.kept:
            left_out.append(title)
            continue
        for client, row in zip(clients, rows, strict=True):
            if row.cells[column] and is_optimizer:
                client["optimizer"] = row.cells[column]
            elif row.cells[column]:
                client.setdefault("custom", {})[title] = row.cells[column]
    if left_out:
        log.info("Left out the columns of text: %s. --keep-column keeps one as custom values.", listed(left_out, 8))
