"""Tables with a row for each client and a column for each label."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.cells import Row
from tracekit_formats.columns import (
    PROFILE_NUMBERS,
    holds_text,
    is_whole,
    numbers_in,
    numbers_rows,
    profile_values,
    require,
)
from tracekit_formats.counts import Block, as_counts
from tracekit_formats.doubts import refuse_doubtful_labels, refuse_samples, refuse_turned
from tracekit_formats.matrices import label_counts
from tracekit_formats.names import counts_samples, label_in, name_clients, refuse_case_twins, role_of
from tracekit_formats.numbers import is_number
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet
from tracekit_formats.summaries import check_totals, sum_among, summary_rows

log = logging.getLogger("tracekit")
_FOR_REPEATED_CLIENT = (
    "If each row is a sample, name the clients' column with --client-column and its labels with --label-column. "
    "Else choose rows with --where."
)


def read_holdings(sheet: Sheet) -> Document:
    sheet, rows = _upright(sheet, list(sheet.rows))
    key = _id_column(sheet, rows)
    totals, statistics = ([], []) if key is None else summary_rows(rows, key)
    summaries = {row.line for row in (*totals, *statistics)}
    rows = [row for row in rows if row.line not in summaries]
    ids = [str(number) if key is None else row.cells[key] for number, row in enumerate(rows)]
    _check_names(sheet, "client", ids, "line", [row.line for row in rows])

    settings, words, labels = _columns(sheet, rows, key)
    refuse_samples(sheet, rows, key, words, [*labels, *settings.values()])
    # One call, so that one decimal mark has to fit them all.
    values, given = numbers_in(sheet, rows, [*labels, *settings.values()], counts=True)
    clients: list[Document] = [{"id": name} for name in ids]
    for (role, column), numbers in zip(settings.items(), values.T[len(labels) :], strict=True):
        for client, value in zip(clients, profile_values(sheet, rows, role, column, numbers), strict=True):
            client[role] = value
    values, given = values[:, : len(labels)], given[:, : len(labels)]
    if labels:
        # An empty cell or a dash means none, but "n/a" beside other counts could mean anything.
        none = np.array([[len(row.cells[column]) <= 1 for column in labels] for row in rows], bool).reshape(given.shape)
        require(sheet, rows, labels, given | none | ~given.any(1, keepdims=True), "could be 0 or unknown. Write 0")
    volume, volumes = settings.get("volume"), np.array([client.get("volume") for client in clients], float)
    stated = Block(rows, labels, np.where(given, values, 0), given.sum(1) > 0, volumes)
    block = _without_sum_column(sheet, stated)
    # Columns that add up to a total are counts, whatever they look like.
    added_up = block is not stated or np.array_equal(block.cells.sum(1), volumes)
    block, clients = _without_sum_row(block, clients)
    if labels:
        if key == 0 and ids and sheet.client_column() is None and not name_clients(ids):
            refuse_turned(sheet, ids, labels)
        refuse_doubtful_labels(sheet, block, added_up=added_up, beside_text=bool(words))
        _add_counts(sheet, block, clients, volume)
        labels = [column for column, held in zip(block.columns, block.cells.sum(0), strict=True) if held]
    _add_text(sheet, block.rows, words, clients)
    samples = sum(client.get("volume") or 0 for client in clients)
    check_totals(sheet, totals, labels if volume is None else [volume], samples)
    if summaries:
        log.info("Left out the summary on line %s.", listed([str(line) for line in sorted(summaries)], 5))
    return {"clients": clients}


def _upright(sheet: Sheet, rows: list[Row]) -> tuple[Sheet, list[Row]]:
    """The table with a row for each client, turned round if its titles show that it has a column for each."""
    if not rows:
        raise TracekitError("it has a header and no rows.")
    if not sheet.titles:
        raise TracekitError("it has no column of clients or counts.")
    if sheet.options.client_column is not None or sheet.client_column() is not None:
        return sheet, rows
    turned = name_clients(sheet.titles[1:]) and not name_clients(row.cells[0] for row in rows)
    if not (turned or sheet.options.label_column or role_of(sheet.titles[0]) == "label"):
        return sheet, rows
    titles, *cells = (list(column) for column in zip(sheet.titles, *(row.cells for row in rows), strict=True))
    log.info("Its rows are labels, so its columns are taken for the clients, and count as lines 1, 2 and so on.")
    return replace(sheet, titles=["client", *titles[1:]]), [Row(line, row) for line, row in enumerate(cells, 1)]


def _id_column(sheet: Sheet, rows: Sequence[Row]) -> int | None:
    found = sheet.client_column()
    if found is not None or sheet.options.client_column:
        return found
    if not sheet.titles[0] or any(
        not is_number(text) or re.match("0[0-9]", text) for row in rows if (text := row.cells[0])
    ):
        return 0
    stems = {re.sub("[0-9]+$", "", title) for title in sheet.titles if role_of(title) is None}
    if role_of(sheet.titles[0]) in PROFILE_NUMBERS or (len(stems) == 1 and sheet.titles[0][-1].isdigit()):
        return None
    raise TracekitError(
        f"the first column, {sheet.titles[0]!r}, could hold ids or counts. Name the ids' column with --client-column, "
        "or pass --client-column none to number the rows. If each row is a round, call that column `round`."
    )


def _columns(sheet: Sheet, rows: Sequence[Row], key: int | None) -> tuple[dict[str, int], list[int], list[int]]:
    """The columns of settings by role, those of text, and those of labels."""
    named = {"volume": sheet.options.count_column} if sheet.options.count_column else {}
    found = {role: sheet.with_role(role) for role in PROFILE_NUMBERS if role not in named}
    found |= {role: sheet.named(title, "--count-column") for role, title in named.items()}
    settings = {role: column for role, column in found.items() if column is not None and column != key}
    words, labels = [], []
    for column, title in enumerate(sheet.titles):
        # An untitled first column beside the ids is a data frame's index.
        unused = not title and not (column and any(row.cells[column] for row in rows))
        if unused or column == key or column in settings.values():
            continue
        if holds_text(rows, column):
            words.append(column)
        elif sheet.filtered(column) and column not in sheet.kept():
            continue
        elif role_of(title) != "id" and not (column < (key or 0) and numbers_rows(rows, column)):
            labels.append(column)
    if len(sheet.titles) == 1 and key is not None and sheet.client_column() is None:
        raise TracekitError("it has only one column. Separate its cells with commas, semicolons or tabs.")
    if len(labels) == 1 and "volume" not in settings and counts_samples(sheet.titles[labels[0]]):
        settings["volume"] = labels.pop()
    return settings, words, labels


def _check_names(sheet: Sheet, what: str, names: Sequence[str], unit: str, places: Sequence[int]) -> None:
    """`places` are the numbers of the lines or columns that the names stand in."""
    if "" in names:
        raise TracekitError(f"{unit} {places[names.index('')]} names no {what}. Fill it in or remove it.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        where = listed([f"{unit} {place}" for name, place in zip(names, places, strict=True) if name == twice[0]], 3)
        fix = _FOR_REPEATED_CLIENT if what == "client" else "Rename one."
        raise TracekitError(f"the {what} {twice[0]!r} stands more than once: {where}. {fix}")
    if not sheet.options.case_sensitive:
        refuse_case_twins(f"{what}s", names)


def _add_text(sheet: Sheet, rows: Sequence[Row], columns: Sequence[int], clients: Sequence[Document]) -> None:
    """Text could be about a person, so beside the optimizer only what the user has asked for is kept."""
    kept, left_out = sheet.kept(), []
    for column in columns:
        title = sheet.titles[column]
        if role_of(title) != "optimizer" and column not in kept:
            left_out.append(title)
            continue
        for client, row in zip(clients, rows, strict=True):
            if row.cells[column] and role_of(title) == "optimizer":
                client["optimizer"] = row.cells[column]
            elif row.cells[column]:
                client.setdefault("custom", {})[title] = row.cells[column]
    if left_out:
        log.info("Left out the columns of text: %s. --keep-column keeps one as custom values.", listed(left_out, 8))


def _without_sum_column(sheet: Sheet, block: Block) -> Block:
    titles, kept = [sheet.titles[column] for column in block.columns], sheet.kept()
    places = [place for place, column in enumerate(block.columns) if column not in kept]
    place, sure = sum_among(block.cells.T, titles, places)
    if place is None or np.array_equal(block.cells.sum(1), block.volumes):
        return block
    if not sure:
        raise TracekitError(
            f"the column {titles[place]!r} is the sum of the others. "
            "Name it with --count-column if it is the total, or with --keep-column if it is a label."
        )
    log.info("Took the column %r, which is the sum of the others, for the total.", titles[place])
    columns = [*block.columns[:place], *block.columns[place + 1 :]]
    return block._replace(columns=columns, cells=np.delete(block.cells, place, axis=1))


def _without_sum_row(block: Block, clients: list[Document]) -> tuple[Block, list[Document]]:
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
    kept = slice(None, -1) if place else slice(1, None)
    return Block(rows[kept], columns, cells[kept], known[kept], volumes[kept]), clients[kept]


def _add_counts(sheet: Sheet, block: Block, clients: Sequence[Document], volume: int | None) -> None:
    names = [label_in(sheet.titles[column]) for column in block.columns]
    _check_names(sheet, "label", names, "column", [column + 1 for column in block.columns])
    rest = block.volumes[:, None] - block.cells
    if len(names) == 1 and block.columns[0] in sheet.kept() and is_whole(np.hstack([rest, block.cells])).all():
        held = label_counts(np.hstack([block.cells, rest]), [*names, f"not {names[0]}"])
    else:
        held = label_counts(as_counts(sheet, block, volume), names)
    for client, counts, known in zip(clients, held, block.known, strict=True):
        if known or client.get("volume") == 0:
            client.update(label_counts=counts, volume=sum(counts.values()))
