"""Tells what a table's row is (a round, a sample or a client), and hands the table to the reader of that kind.

Training and evaluation samples can be told apart in a column, in the titles or in the clients' ids. The last two are
turned into the first here, so that the readers know only a split column.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from tracekit.errors import TracekitError
from tracekit_formats.client_tables import read_client_table, unnamed_clients
from tracekit_formats.label_counts import join_splits, unknown_split
from tracekit_formats.names import folded, is_size_title, is_total, is_trait, role_of, split_of, without_split
from tracekit_formats.options import Document
from tracekit_formats.round_tables import read_round_table, round_column
from tracekit_formats.sample_tables import read_sample_table
from tracekit_formats.sheet import Row, Sheet, cells_in, distinct, holds_text, require_rows


def read_table(sheet: Sheet) -> Document:
    options = sheet.options
    sheet, head = sheet.peek()
    require_rows(head)
    sheet, head = _with_plain_ids(sheet, head).peek()
    number = round_column(sheet, head) if options.label_column is None else None
    if number is not None:
        return read_round_table(sheet, sheet.titles[number])

    sheet, head = _stacked(sheet, head).peek()
    label, client = sheet.label_column(), sheet.client_column()
    split = _split_column(sheet, head, (label, client))
    if client is not None and not options.client_column and all(map(split_of, cells_in(head, client))):
        raise TracekitError(
            f"the column {sheet.titles[client]!r} holds splits. Name the clients' column with --client-column."
        )
    if label is None:
        are_samples = sheet.said_none(options.label_column) or options.count_column == "none"
    else:
        has_clients = client is not None or bool(options.client_column or options.count_column)
        are_samples = has_clients or not _lists_labels(sheet, head, label)
    if are_samples:
        return read_sample_table(sheet, head, label, split)

    # Rows are also samples if a client has several. A column `id` or `name` is not known to hold clients.
    known = client if options.client_column or sheet.with_role("client") is not None else None
    if known is not None and _repeats(head, known, split):
        return read_sample_table(sheet, head, None, split)
    rows = list(sheet.rows)
    sheet = replace(sheet, rows=rows)
    if known is not None and len(rows) > len(head) and _repeats(rows, known, split):
        return read_sample_table(sheet, head, None, split)

    if split is None:
        return read_client_table(sheet)
    key = client or 0
    if known is None and not sheet.filtered(split) and distinct(rows, key) == len(rows):
        raise unnamed_clients(sheet, head, key, [column for column in range(len(sheet.titles)) if column != split])
    return _clients_by_split(sheet, split)


def _lists_labels(sheet: Sheet, head: Sequence[Row], label: int) -> bool:
    """Whether each row is a label, with its counts in the clients' columns."""
    if label:
        return not sheet.options.label_column
    return distinct(head, 0) == len(head) and not any(holds_text(head, each) for each in range(1, len(sheet.titles)))


def _repeats(rows: Sequence[Row], client: int, split: int | None) -> bool:
    """Whether a client has several rows in one split. Subtotals may share a name."""
    seen: dict[str, set[str]] = {}
    for row in rows:
        name = row.cells[client]
        names = seen.setdefault("" if split is None else folded(row.cells[split]), set())
        if name in names and name and not is_total(name):
            return True
        names.add(name)
    return False


def _clients_by_split(sheet: Sheet, split: int) -> Document:
    """Read each split's rows as a table of clients."""
    parts: dict[str, list[Row]] = {}
    for line, cells in sheet.rows:
        # The totals of all splits belong to none.
        if split_of(cells[split]) or not any(map(is_total, cells)):
            parts.setdefault(cells[split], []).append(Row(line, cells[:split] + cells[split + 1 :]))
    narrowed = replace(sheet, titles=sheet.titles[:split] + sheet.titles[split + 1 :])
    clients = {value: read_client_table(replace(narrowed, rows=rows))["clients"] for value, rows in parts.items()}
    return {"clients": join_splits(sheet, split, clients)}


def _split_column(sheet: Sheet, head: Sequence[Row], taken: Collection[int | None]) -> int | None:
    """The column, other than those `taken`, whose values are such as `train` and `test`."""
    found = []
    for column, title in enumerate(sheet.titles):
        if column in sheet.kept or column in taken:
            continue
        titled = re.fullmatch(r"split|is (?:train|test|val|valid)(?:ing)?", folded(title))
        if not titled and not any(split_of(row.cells[column]) for row in (head[0], head[-1], head[len(head) // 2])):
            continue
        values = set(map(folded, cells_in(head, column)))
        if all(map(split_of, values)) or (len(values) < 5 and values & {"train", "training", "test"}):
            found.append(column)
        elif titled and not sheet.filtered(column):
            raise unknown_split(title, next(row.cells[column] for row in head if not split_of(row.cells[column])))
    return sheet.only("split", list(filter(sheet.filtered, found)) or found)


def _with_plain_ids(sheet: Sheet, head: Sequence[Row]) -> Sheet:
    """The sheet with the clients `0.0` and `train_0` as `0`. The second also gives a split column, if there is none."""
    client = sheet.client_column() if sheet.options.client_column else sheet.with_role("client")
    if client is None:
        return sheet

    def renamed(row: Row, name: str, *more: str) -> Row:
        return Row(row.line, [*row.cells[:client], name, *row.cells[client + 1 :], *more])

    names = cells_in(head, client)
    if all(re.fullmatch(r"[0-9]+\.0", name) for name in names):
        return replace(sheet, rows=(renamed(row, row.cells[client].removesuffix(".0")) for row in sheet.rows))
    if not all(all(without_split(name)) for name in names):
        return sheet
    parted = ((row, *without_split(row.cells[client])) for row in sheet.rows)
    if _split_column(sheet, head, (client,)) is not None:
        return replace(sheet, rows=(renamed(row, name) for row, _, name in parted))
    if not any(split_of(without_split(name)[0]) == "train" for name in names):
        return sheet
    rows = (renamed(row, name, split) for row, split, name in parted)
    return replace(sheet, titles=[*sheet.titles, "split"], rows=rows)


def _stacked(sheet: Sheet, head: Sequence[Row]) -> Sheet:
    """A table with columns such as `train` and `test`, or `train_cat` and `test_cat`, with a row for each split."""
    label = sheet.label_column()
    if sheet.options.count_column:
        return sheet
    parts: dict[str, dict[str, int]] = {}
    plain, totals = [], []
    for column, title in enumerate(sheet.titles):
        split, rest = without_split(title)
        if rest in ("", "num") or role_of(rest) == "volume" or is_size_title(rest):
            rest = "count"
        if column in sheet.kept or not split or holds_text(head, column) or role_of(title) in ("batch_size", "epochs"):
            if role_of(title) == "volume":
                totals.append(column)
            else:
                plain.append(column)
        elif parts.setdefault(split, {}).setdefault(rest, column) != column:
            return sheet
    names = list(dict.fromkeys(name for part in parts.values() for name in part))
    are_labels = label is None and len(names) > 1 and not any(map(is_trait, names))
    if len(set(map(split_of, parts))) < 2 or not (names == ["count"] or are_labels):
        return sheet
    others = [column for column in plain if column not in (0, label, sheet.client_column())]
    if any(not holds_text(head, column) and role_of(sheet.titles[column]) is None for column in others):
        return sheet
    # A total of all splits belongs to none of them.
    for row in head if totals else ():
        cells = [row.cells[column] for part in parts.values() for column in part.values()]
        if {row.cells[total] for total in totals} != {str(sum(int(cell) for cell in cells if cell.isdecimal()))}:
            return sheet
    rows = (
        Row(line, [*(cells[c] for c in plain), split, *(cells[part[name]] if name in part else "0" for name in names)])
        for line, cells in sheet.rows
        for split, part in parts.items()
    )
    titles = [*(sheet.titles[column] for column in plain), "split", *names]
    options = replace(sheet.options, keep_columns=[*(sheet.options.keep_columns or ()), *names])
    return replace(sheet, titles=titles, rows=rows, options=options)
