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
from tracekit_formats.columns import PROFILE_NUMBERS, holds_text, numbers_in, profile_values, require
from tracekit_formats.counts import Block, as_counts
from tracekit_formats.matrices import label_counts
from tracekit_formats.names import is_split, is_total, label_name, mentions_setting, refuse_case_twins, role_of
from tracekit_formats.numbers import is_number
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet
from tracekit_formats.summaries import check_totals, sum_among, summary_rows

log = logging.getLogger("tracekit")
_FOR_REPEATED_CLIENT = "If each row is a sample, name its labels with --label-column; else choose rows with --where."


def read_holdings(sheet: Sheet) -> Document:
    sheet, rows = _upright(sheet, list(sheet.rows))
    key = _id_column(sheet, rows)
    totals, statistics = ([], []) if key is None else summary_rows(rows, key)
    summaries = {row.line for row in (*totals, *statistics)}
    rows = [row for row in rows if row.line not in summaries]
    ids = [str(number) if key is None else row.cells[key] for number, row in enumerate(rows)]
    _check_names(sheet, "client", ids, [f"line {row.line}" for row in rows])

    settings, words, labels = _columns(sheet, rows, key)
    # One call, so that one decimal mark has to fit them all.
    values, given = numbers_in(sheet, rows, [*labels, *settings.values()], counts=True)
    clients: list[Document] = [{"id": name} for name in ids]
    for (role, column), numbers in zip(settings.items(), values.T[len(labels) :], strict=True):
        for client, value in zip(clients, profile_values(sheet, rows, role, column, numbers), strict=True):
            client[role] = value
    for column in words:
        _add_text(clients, sheet.titles[column], [row.cells[column] for row in rows])
    if custom := [sheet.titles[column] for column in words if role_of(sheet.titles[column]) != "optimizer"]:
        log.info("Kept the columns of text as custom values, which a replay does not use: %s.", listed(custom, 8))
    volume = settings.get("volume")
    if labels:
        values, given = values[:, : len(labels)], given[:, : len(labels)]
        # An empty cell or a dash means none, but "n/a" beside other counts could mean anything.
        none = np.array([[len(row.cells[column]) <= 1 for column in labels] for row in rows], bool).reshape(given.shape)
        require(sheet, rows, labels, given | none | ~given.any(1, keepdims=True), "could be 0 or unknown. Write 0")
        volumes = np.array([client.get("volume") for client in clients], float)
        block, clients = _without_sums(
            sheet, Block(rows, labels, np.where(given, values, 0), given.sum(1) > 0, volumes), clients
        )
        _add_counts(sheet, block, clients, volume)
        labels = [column for column, held in zip(block.columns, block.cells.sum(0), strict=True) if held]
    samples = sum(client.get("volume") or 0 for client in clients)
    check_totals(sheet, totals, labels if volume is None else [volume], samples)
    if summaries:
        log.info("Left out the summary on line %s.", listed([str(line) for line in sorted(summaries)], 5))
    return {"clients": clients}


def _upright(sheet: Sheet, rows: list[Row]) -> tuple[Sheet, list[Row]]:
    """The table with a row for each client, turned round if its titles show that it has a column for each."""
    if not rows:
        raise TracekitError("it has a header and no rows.")
    if sheet.options.client_column is not None or sheet.client_column() is not None:
        return sheet, rows
    kinds = {role_of(re.sub(r"[0-9]+$|\b[A-Z]$", "", title)) for title in sheet.titles[1:] if not is_total(title)}
    if role_of(sheet.titles[0]) != "label" and (sheet.titles[0] or kinds != {"client"}):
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
    settings = {role: column for role in PROFILE_NUMBERS if (column := sheet.with_role(role)) is not None}
    settings = {role: column for role, column in settings.items() if column != key}
    words, labels = [], []
    for column, title in enumerate(sheet.titles):
        # An untitled first column beside the ids is a data frame's index.
        unused = not title and not (column and any(row.cells[column] for row in rows))
        if unused or column == key or column in settings.values():
            continue
        if holds_text(rows, column):
            words.append(column)
        elif role_of(title) != "id" and not (column < (key or 0) and _numbers_rows(rows, column)):
            labels.append(column)
    if words and not labels and not settings and sheet.client_column() is None:
        raise TracekitError("it has no counts. If each row is a sample, pass --client-column and --label-column.")
    if len(sheet.titles) == 1 and key is not None and sheet.client_column() is None:
        raise TracekitError("it has only one column. Separate its cells with commas, semicolons or tabs.")
    if odd := [sheet.titles[column] for column in labels if mentions_setting(sheet.titles[column])]:
        raise TracekitError(
            f"the column {odd[0]!r} is hardly a label. Call it `batch_size` or `epochs` if that is what it holds, "
            "or leave it out with --ignore-column."
        )
    if len(labels) > 1 and all(is_split(sheet.titles[column]) for column in labels):
        raise TracekitError(
            f"the columns {listed([sheet.titles[column] for column in labels], 5)} are splits, not labels. Call the "
            "training one `volume` and the evaluation one `eval_volume`, and leave out the rest with --ignore-column."
        )
    return settings, words, labels


def _numbers_rows(rows: Sequence[Row], column: int) -> bool:
    return any(all(row.cells[column] == str(number) for number, row in enumerate(rows, first)) for first in (0, 1))


def _check_names(sheet: Sheet, what: str, names: Sequence[str], places: Sequence[str]) -> None:
    if "" in names:
        raise TracekitError(f"{places[names.index('')]} names no {what}. Fill it in or remove it.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        where = listed([place for name, place in zip(names, places, strict=True) if name == twice[0]], 3)
        fix = _FOR_REPEATED_CLIENT if what == "client" else "Rename one."
        raise TracekitError(f"the {what} {twice[0]!r} stands more than once: {where}. {fix}")
    if not sheet.options.case_sensitive:
        refuse_case_twins(f"{what}s", names)


def _add_text(clients: Sequence[Document], title: str, cells: Sequence[str]) -> None:
    for client, cell in zip(clients, cells, strict=True):
        if cell and role_of(title) == "optimizer":
            client["optimizer"] = cell
        elif cell:
            client.setdefault("custom", {})[title] = cell


def _without_sums(sheet: Sheet, block: Block, clients: list[Document]) -> tuple[Block, list[Document]]:
    rows, columns, cells, known, volumes = block
    if (place := sum_among(cells.T, [sheet.titles[column] for column in columns], "column")) is not None:
        columns, cells = [*columns[:place], *columns[place + 1 :]], np.delete(cells, place, axis=1)
    if odd := [sheet.titles[column] for column in columns if is_total(sheet.titles[column])]:
        raise TracekitError(
            f"the column {odd[0]!r} looks like a total, but is not the sum of the others. "
            "Call it `total` if it counts the samples, rename it if it is a label, or use --ignore-column."
        )
    place = sum_among(cells, [client["id"] for client in clients], "row")
    kept = slice(None) if place is None else slice(None, -1) if place else slice(1, None)
    return Block(rows[kept], columns, cells[kept], known[kept], volumes[kept]), clients[kept]


def _add_counts(sheet: Sheet, block: Block, clients: Sequence[Document], volume: int | None) -> None:
    names = [label_name(sheet.titles[column]) for column in block.columns]
    _check_names(sheet, "label", names, [f"column {column + 1}" for column in block.columns])
    held = label_counts(as_counts(sheet, block, volume), names)
    for client, counts, known in zip(clients, held, block.known, strict=True):
        if known or client.get("volume") == 0:
            client.update(label_counts=counts, volume=sum(counts.values()))
