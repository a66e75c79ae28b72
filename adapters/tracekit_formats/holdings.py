"""Tables with a row for each client and a column for each label."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.cells import Row
from tracekit_formats.columns import PROFILE_NUMBERS, Floats, holds_text, is_whole, numbers_in, profile_values, require
from tracekit_formats.matrices import label_counts, scaled_to
from tracekit_formats.names import is_statistic, is_total, label_name, refuse_case_twins, role_of
from tracekit_formats.numbers import is_number
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet

log = logging.getLogger("tracekit")


def read_holdings(sheet: Sheet) -> Document:
    rows = list(sheet.rows)
    if not rows:
        raise TracekitError("it has a header and no rows.")
    if sheet.options.client_column is None and sheet.client_column() is None and role_of(sheet.titles[0]) == "label":
        titles, *cells = (list(column) for column in zip(sheet.titles, *(row.cells for row in rows), strict=True))
        log.info("Its rows are labels, so its columns are taken for the clients, and count as lines 1, 2 and so on.")
        rows = [Row(line, row) for line, row in enumerate(cells, 1)]
        sheet = replace(sheet, titles=["client", *titles[1:]])
    key = _id_column(sheet, rows)
    ids = [str(number) if key is None else row.cells[key] for number, row in enumerate(rows)]
    totals = [row for name, row in zip(ids, rows, strict=True) if is_total(name) or (not name and row is rows[-1])]
    summaries = {row.line for name, row in zip(ids, rows, strict=True) if is_statistic(name)} | {r.line for r in totals}
    ids = [name for name, row in zip(ids, rows, strict=True) if row.line not in summaries]
    rows = [row for row in rows if row.line not in summaries]
    _check_names(sheet, "client", ids, [f"line {row.line}" for row in rows])

    roles = {role: column for role in PROFILE_NUMBERS if (column := sheet.with_role(role)) not in (None, key)}
    numeric = {role: column for role, column in roles.items() if column is not None}
    others = [column for column in range(len(sheet.titles)) if column != key and column not in numeric.values()]
    # An untitled first column beside the ids is a data frame's index.
    others = [
        column for column in others if (column and any(row.cells[column] for row in rows)) or sheet.titles[column]
    ]
    others = [column for column in others if role_of(sheet.titles[column]) != "id" or holds_text(rows, column)]
    words = [column for column in others if holds_text(rows, column)]
    labels = [column for column in others if column not in words]
    if words and not labels and not numeric and sheet.client_column() is None:
        raise TracekitError("it has no counts. If each row is a sample, pass --client-column and --label-column.")
    values, given = numbers_in(sheet, rows, [*labels, *numeric.values()], counts=True)
    fields = {
        role: profile_values(sheet, rows, role, column, values[:, len(labels) + place])
        for place, (role, column) in enumerate(numeric.items())
    }
    clients: list[dict[str, Any]] = [
        {"id": name, **{role: found[place] for role, found in fields.items()}} for place, name in enumerate(ids)
    ]
    for column in words:
        title = sheet.titles[column]
        for client, row in zip(clients, rows, strict=True):
            if row.cells[column] and role_of(title) == "optimizer":
                client["optimizer"] = row.cells[column]
            elif row.cells[column]:
                client.setdefault("custom", {})[title] = row.cells[column]
    if labels:
        values, given = values[:, : len(labels)], given[:, : len(labels)]
        # An empty cell or a dash means none, but "n/a" beside other counts could mean anything.
        plain = np.array([[len(row.cells[column]) <= 1 for column in labels] for row in rows], bool).reshape(
            given.shape
        )
        require(sheet, rows, labels, given | plain | ~given.any(1, keepdims=True), "could be 0 or unknown. Write 0")
        _add_labels(sheet, rows, clients, labels, np.where(given, values, 0), given.any(1))
    if summaries:
        _check_total(sheet, totals[-1:], clients, numeric.get("volume"), labels)
        log.info("Left out the summary on line %s.", listed([str(line) for line in sorted(summaries)], 5))
    return {"clients": clients}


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
        f"the first column, {sheet.titles[0]!r}, could hold ids or counts. "
        "Name the ids' column with --client-column, or pass --client-column none to number the rows."
    )


def _check_names(sheet: Sheet, what: str, names: Sequence[str], places: Sequence[str]) -> None:
    if "" in names:
        raise TracekitError(f"{places[names.index('')]} names no {what}. Fill it in or remove it.")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        where = listed([place for name, place in zip(names, places, strict=True) if name == twice[0]], 3)
        fix = "If each row is a sample, name its labels with --label-column." if what == "client" else "Rename one."
        raise TracekitError(f"the {what} {twice[0]!r} stands more than once: {where}. {fix}")
    if not sheet.options.case_sensitive:
        refuse_case_twins(f"{what}s", names)


def _add_labels(
    sheet: Sheet, rows: Sequence[Row], clients: list[Document], columns: list[int], cells: Floats, given: Any
) -> None:
    require(sheet, rows, columns, np.isfinite(cells) & (cells >= 0), "is neither a count nor a share")
    # Sums under a title that we do not know, such as one in another language, would count every sample twice.
    if len(rows) > 2 and len(columns) > 2 and cells.any() and np.array_equal(cells[:, -1], cells[:, :-1].sum(1)):
        log.info("Left out the column %r, which is the sum of the others.", sheet.titles[columns[-1]])
        columns, cells = columns[:-1], cells[:, :-1]
    if len(rows) > 3 and np.count_nonzero(cells[-1]) > 1 and np.array_equal(cells[-1], cells[:-1].sum(0)):
        log.info("Left out the row %r, which is the sum of the others.", clients.pop()["id"])
        rows, cells, given = rows[:-1], cells[:-1], given[:-1]
    names = [label_name(sheet.titles[column]) for column in columns]
    _check_names(sheet, "label", names, [f"column {column + 1}" for column in columns])
    sums, volumes = cells.sum(1), np.array([client.get("volume") for client in clients], float)
    compared = given & ~np.isnan(volumes)
    percent = any("%" in row.cells[column] for row in rows[:20] for column in columns)
    whole = 100 if percent or np.median(sums[sums > 0] if sums.any() else [0]) > 10 else 1
    fits = (np.abs(sums / whole - 1) <= 0.05) | ~given | ((sums == 0) & (volumes == 0))
    exact = is_whole(cells)
    if (
        percent
        or not exact.all()
        or (fits.all() and 2 * np.count_nonzero(sums[compared] == volumes[compared]) < compared.sum())
    ):
        if not percent and fits.mean() < 0.5:
            require(sheet, rows, columns, exact, "is not a count, and the rows do not add up as shares would")
        for row, total, fine, known in zip(rows, sums, fits, compared | ~given, strict=True):
            if not fine:
                raise TracekitError(f"the shares on line {row.line} add up to {total:g}, not to {whole}.")
            if not known:
                raise TracekitError(f"line {row.line} has shares and no total. Add a column `total` of sample counts.")
        log.info("Turned label shares into counts that add up to each client's total.")
        cells = scaled_to(cells, np.where(given, volumes, 0))
    elif (wrong := np.flatnonzero(compared & (sums != volumes))).size:
        raise TracekitError(
            f"the counts on line {rows[wrong[0]].line} add up to {sums[wrong[0]]:,.0f}, but its total is "
            f"{volumes[wrong[0]]:,.0f}. The columns taken for labels are {listed(names, 12)}; "
            "leave out any that is not one with --ignore-column."
        )
    for client, counts, known in zip(clients, label_counts(cells, names), given, strict=True):
        if known or client.get("volume") == 0:
            client.update(label_counts=counts, volume=sum(counts.values()))


def _check_total(
    sheet: Sheet, totals: list[Row], clients: list[Document], volume: int | None, labels: list[int]
) -> None:
    """A totals row that disagrees means that rows are missing, or that it is a client with an unlucky name."""
    columns = labels if volume is None else [volume]
    if not totals or not columns or sheet.options.where or any(totals[0].cells[c].startswith("=") for c in columns):
        return
    columns = [
        c
        for c in columns
        if volume is not None or any(label_name(sheet.titles[c]) in (k.get("label_counts") or ()) for k in clients)
    ]
    values, given = numbers_in(sheet, totals, columns, counts=True)
    stated, found = np.nansum(values), sum(client.get("volume") or 0 for client in clients)
    if given.all() and stated != found:
        raise TracekitError(
            f"line {totals[0].line} looks like the totals, but has {stated:,.0f} samples where the other rows have "
            f"{found:,}. Correct or remove it or, if it is a client, rename it."
        )
