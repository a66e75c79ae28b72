"""Tells what a table's row is: a round, a sample, a client's samples of one label, or a client."""

import re
from collections.abc import Sequence
from dataclasses import replace

from tracekit.errors import TracekitError
from tracekit_formats.cells import Row
from tracekit_formats.columns import holds_text
from tracekit_formats.curves import read_curves, round_column
from tracekit_formats.doubts import unnamed_clients
from tracekit_formats.holdings import read_holdings
from tracekit_formats.names import folded, is_total, split_of, without_split
from tracekit_formats.options import Document
from tracekit_formats.samples import read_samples
from tracekit_formats.sheets import Sheet
from tracekit_formats.splits import joined, split_column, stacked

_HEAD = 1000
"""How many rows are looked at to tell what the columns hold."""


def read_table(sheet: Sheet) -> Document:
    options = sheet.options
    sheet, head = sheet.peek(_HEAD)
    if not head:
        raise TracekitError("it has a header and no rows.")
    sheet, head = _with_plain_ids(sheet, head).peek(_HEAD)
    if options.label_column is None and (number := round_column(sheet, head)) is not None:
        return read_curves(sheet, sheet.titles[number])
    sheet, head = stacked(sheet, head, _label_column(sheet)).peek(_HEAD)
    label, unlabelled = _label_column(sheet), sheet.said_none(options.label_column)
    client = sheet.client_column()
    split = split_column(sheet, head, (label, client))
    if client is not None and not options.client_column and all(split_of(row.cells[client]) for row in head):
        raise TracekitError(
            f"the column {sheet.titles[client]!r} holds splits. Name the clients' column with --client-column."
        )
    has_clients = options.client_column or options.count_column or client is not None
    has_clients = has_clients or (label is not None and not _lists_labels(sheet, head, label))
    if unlabelled or (label is not None and has_clients) or (label is None and options.count_column == "none"):
        return read_samples(sheet, head, label, split)
    # A column that is only called `id` or `name` is not known to hold clients.
    known = client if options.client_column or sheet.with_role("client") is not None else None
    if known is not None and _repeats(head, known, split):
        return read_samples(sheet, head, None, split)
    rows = list(sheet.rows)
    sheet = replace(sheet, rows=rows)
    if known is not None and len(rows) > len(head) and _repeats(rows, known, split):
        return read_samples(sheet, head, None, split)
    if split is None:
        return read_holdings(sheet)
    key = client or 0
    if known is None and not sheet.filtered(split) and len({row.cells[key] for row in rows}) == len(rows):
        raise unnamed_clients(sheet, head, key, [column for column in range(len(sheet.titles)) if column != split])
    return _holdings_by_split(sheet, rows, split)


def _label_column(sheet: Sheet) -> int | None:
    title = sheet.options.label_column
    return None if sheet.said_none(title) else sheet.with_role("label", title, "--label-column")


def _lists_labels(sheet: Sheet, head: Sequence[Row], label: int) -> bool:
    """Whether each row is a label, with its counts in the clients' columns."""
    if label:
        return not sheet.options.label_column
    distinct = len({row.cells[0] for row in head}) == len(head)
    return distinct and not any(holds_text(head, column) for column in range(1, len(sheet.titles)))


def _with_plain_ids(sheet: Sheet, head: Sequence[Row]) -> Sheet:
    """The clients `0.0` and `1.0` are 0 and 1. So are `train_0` and `test_1`, which also give the split."""
    client = (
        sheet.client_column() if sheet.options.client_column else sheet.with_role("client", None, "--client-column")
    )
    if client is None:
        return sheet
    names = {row.cells[client] for row in head}
    if all(re.fullmatch(r"[0-9]+\.0", name) for name in names):
        rows = (
            Row(n, [*cells[:client], cells[client].removesuffix(".0"), *cells[client + 1 :]]) for n, cells in sheet.rows
        )
        return replace(sheet, rows=rows)
    if not all(all(without_split(name)) for name in names):
        return sheet
    added = split_column(sheet, head, (client,)) is None
    if added and not any(split_of(without_split(name)[0]) == "train" for name in names):
        return sheet

    def parted(row: Row) -> Row:
        split, name = without_split(row.cells[client])
        return Row(row.line, [*row.cells[:client], name, *row.cells[client + 1 :], *[split] * added])

    return replace(sheet, titles=sheet.titles + ["split"] * added, rows=map(parted, sheet.rows))


def _repeats(rows: Sequence[Row], client: int, split: int | None) -> bool:
    """Whether a client has several rows in one split. Subtotals may share a name."""
    seen: dict[str, set[str]] = {}
    for row in rows:
        name, names = row.cells[client], seen.setdefault("" if split is None else folded(row.cells[split]), set())
        if name in names and name and not is_total(name):
            return True
        names.add(name)
    return False


def _holdings_by_split(sheet: Sheet, rows: Sequence[Row], split: int) -> Document:
    parts: dict[str, list[Row]] = {}
    for line, cells in rows:
        # The totals of all splits belong to none.
        if split_of(cells[split]) or not any(map(is_total, cells)):
            parts.setdefault(cells[split], []).append(Row(line, cells[:split] + cells[split + 1 :]))
    narrowed = replace(sheet, titles=sheet.titles[:split] + sheet.titles[split + 1 :])
    clients = {value: read_holdings(replace(narrowed, rows=part))["clients"] for value, part in parts.items()}
    return {"clients": joined(sheet, split, clients)}
