"""Tables of metrics, with a row for each round, or for each client in each round."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from pydantic import BaseModel

from tracekit.errors import TracekitError
from tracekit.format.encoding import DTYPES, shape_of
from tracekit.schema import ClientRound, Round
from tracekit.wording import listed
from tracekit_formats.cells import Row
from tracekit_formats.columns import Floats, holds_text, is_whole, numbers_in, require, where_advice
from tracekit_formats.names import (
    folded,
    in_percent,
    is_private,
    is_statistic,
    is_total,
    metric_name,
    role_of,
    split_of,
    splits_in,
)
from tracekit_formats.numbers import is_number
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet

log = logging.getLogger("tracekit")


def _number_fields(model: type[BaseModel]) -> dict[str, str]:
    return {folded(name): name for name, field in shape_of(model).members.items() if field.kind in DTYPES}


_ROUND_FIELDS = _number_fields(Round)
_CLIENT_FIELDS = _number_fields(ClientRound) | {"num examples": "weight"}


def round_column(sheet: Sheet, head: Sequence[Row]) -> int | None:
    """The column that numbers the rounds. With no clients, an `epoch` that goes up from row to row does."""
    found, titles = sheet.with_role("round"), [folded(title) for title in sheet.titles]
    if found is not None or "epoch" not in titles or sheet.options.client_column or sheet.client_column() is not None:
        return found
    epoch = titles.index("epoch")
    cells = [row.cells[epoch] for row in head]
    if (
        (epoch and holds_text(head, 0))
        or not all(cell.isdecimal() for cell in cells)
        or int(cells[0]) >= int(cells[-1])
    ):
        return None
    log.info("Each %r is taken for a round.", sheet.titles[epoch])
    return epoch


def read_curves(sheet: Sheet, title: str) -> Document:
    """`title` is that of the rounds' column."""
    sheet = _widened(sheet)
    number = sheet.titles.index(title)
    rows = [
        row for row in sheet.rows if not (is_total(first := next(filter(None, row.cells), "")) or is_statistic(first))
    ]
    if not rows:
        raise TracekitError("it has a header and no rows.")
    client = sheet.with_role("client", sheet.options.client_column, "--client-column")
    client = sheet.client_column() if client is None and "phase" in map(folded, sheet.titles) else client
    others = [place for place, title in enumerate(sheet.titles) if title and place not in (number, client)]
    others = [place for place in others if role_of(sheet.titles[place]) != "id"]
    words = {folded(sheet.titles[place]): place for place in others if holds_text(rows, place)}
    columns = [place for place in others if place not in words.values() and not sheet.filtered(place)]
    if private := sorted({place for place in columns if is_private(sheet.titles[place])} - sheet.kept()):
        names = listed([sheet.titles[place] for place in private], 8)
        log.info("Left out the ids and ages: %s. Keep a metric among them with --keep-column.", names)
        columns = [place for place in columns if place not in private]
    for metric in columns:
        _mark_percentages(sheet, rows, metric)
    values, given = numbers_in(sheet, rows, [number, *columns], counts=False)
    require(sheet, rows, [number], is_whole(values[:, 0]), "is not a round's number")
    numbers, values, given = values[:, 0].astype(int), values[:, 1:], given[:, 1:].copy()
    states: dict[str, int] = {
        name: words.pop(name) for name in ("phase", "status") if client is not None and name in words
    }
    if words:
        log.info("Left out the columns of text: %s.", listed([sheet.titles[place] for place in words.values()], 8))
    titles = [sheet.titles[place] for place in columns]
    if client is not None:
        _refuse_setting(sheet, rows, number, client, titles, values[given])
        return _by_client(rows, numbers.tolist(), client, states, titles, values, given)

    order = np.argsort(numbers, kind="stable")
    if (twice := np.flatnonzero(np.diff(numbers[order]) == 0)).size:
        one, other = (rows[place].line for place in order[twice[0] : twice[0] + 2])
        raise TracekitError(
            f"lines {one} and {other} are both round {numbers[order[twice[0]]]}. "
            f"If it holds several runs or splits, choose one, as with {where_advice(sheet, rows, [number], others)}."
        )
    rounds: list[Document] = [{"round": int(value), "metrics": {}} for value in numbers[order]]
    # In the rows of one split, `accuracy` is that split's.
    held = [{row.cells[place] for row in rows} for place in words.values()]
    split = next((min(cells) for cells in held if len(cells) == 1 and split_of(min(cells))), "")
    values, given = values[order], given[order]
    for (title, (group, name)), column, known in zip(_names(titles, split).items(), values.T, given.T, strict=True):
        field = _ROUND_FIELDS.get(folded(title))
        if "loss" in name and _diverged(known, values):
            log.info("%r is empty from round %s on, which is taken for NaN.", title, rounds[known.sum()]["round"])
            known[:] = True
        for place in np.flatnonzero(known).tolist():
            target = rounds[place] if field else rounds[place]["metrics"].setdefault(group, {})
            target[field or name] = float(column[place])
    return {"clients": [], "rounds": rounds}


def _diverged(known: Any, values: Floats) -> bool:
    """Writers leave NaN empty. It shows in that a loss stops for good, and from there another metric stands still."""
    last = int(known.sum())
    if not (1 < last < len(known) - 1 and known[:last].all()):
        return False
    return bool(((values[last:] == values[-1]).all(0) & (values[:last] != values[-1]).any(0)).any())


def _refuse_setting(
    sheet: Sheet, rows: Sequence[Row], number: int, client: int, titles: Sequence[str], values: Floats
) -> None:
    """Where each client has one row, `rounds` may say how long it trained, beside its counts."""
    if len({row.cells[client] for row in rows}) < len(rows) or number in sheet.kept() or sheet.filtered(number):
        return
    like_counts = values.size > 1 and is_whole(values).all() and not _CLIENT_FIELDS.keys() & map(folded, titles)
    if folded(sheet.titles[number]).endswith("rounds") or (
        like_counts and len({row.cells[number] for row in rows}) == 1
    ):
        raise TracekitError(
            f"each client has one row, so {sheet.titles[number]!r} could be a setting. "
            f"If the other columns count samples, pass --ignore-column {sheet.typed(number)}. "
            f"If they are metrics, pass --keep-column {sheet.typed(number)}."
        )


def _mark_percentages(sheet: Sheet, rows: Sequence[Row], column: int) -> None:
    """Give the sign in a title such as `Accuracy (%)` to each of its numbers, so that they are read as fractions."""
    in_title = in_percent(sheet.titles[column])
    if not in_title and not any("%" in row.cells[column] for row in rows):
        return
    for row in rows:
        text = row.cells[column]
        if text[-1:].isdigit() and is_number(text):
            if not in_title and text.strip("0.,"):
                raise TracekitError(f"{sheet.place(row, column)}: {text!r} stands among percentages. Add its sign.")
            row.cells[column] += "%"


def _widened(sheet: Sheet) -> Sheet:
    """A table with the columns `metric` and `value`, as one with a column for each metric. Others stay as they are."""
    places = {folded(title): place for place, title in enumerate(sheet.titles)}
    if not {"metric", "value"} <= places.keys():
        return sheet
    naming = [places[title] for title in ("group", "metric", "position") if title in places]
    keys = [place for place in range(len(sheet.titles)) if place not in (*naming, places["value"])]
    found: dict[tuple[str, ...], tuple[int, dict[str, str]]] = {}
    for row in sheet.rows:
        name = ".".join(filter(None, (row.cells[place] for place in naming)))
        line, values = found.setdefault(tuple(row.cells[place] for place in keys), (row.line, {}))
        if name in values:
            raise TracekitError(f"line {row.line} gives {name!r} again, for the round of line {line}. Remove one.")
        values[name] = row.cells[places["value"]]
    names = list(dict.fromkeys(name for _, values in found.values() for name in values))
    rows = (Row(line, [*key, *(values.get(name, "") for name in names)]) for key, (line, values) in found.items())
    return replace(sheet, titles=[*(sheet.titles[place] for place in keys), *names], rows=rows)


def _names(titles: Sequence[str], split: str = "") -> dict[str, tuple[str, str]]:
    if len(set(titles)) < len(titles):
        raise TracekitError(f"two of its columns are called {max(titles, key=titles.count)!r}. Rename one.")
    names = [metric_name(f"{split} {title}" if split and not splits_in(title) else title) for title in titles]
    return {
        title: name if names.count(name) == 1 else (name[0], title) for title, name in zip(titles, names, strict=True)
    }


def _by_client(
    rows: Sequence[Row],
    numbers: list[int],
    client: int,
    states: dict[str, int],
    titles: list[str],
    values: Any,
    given: Any,
) -> Document:
    rounds: dict[int, list[Document]] = {}
    fields = [_CLIENT_FIELDS.get(folded(title)) for title in _names(titles)]
    for row, number, cells, known in zip(rows, numbers, values.tolist(), given.tolist(), strict=True):
        if not row.cells[client]:
            raise TracekitError(f"line {row.line} names no client. Fill it in or remove it.")
        entry: Document = {name: row.cells[place].lower() for name, place in states.items() if row.cells[place]}
        entry |= {"id": row.cells[client], "metrics": {}}
        for title, field, value, is_known in zip(titles, fields, cells, known, strict=True):
            if is_known and not (field and math.isnan(value)):
                (entry if field else entry["metrics"])[field or title] = value
        rounds.setdefault(number, []).append(entry)
    clients = [{"id": name} for name in dict.fromkeys(row.cells[client] for row in rows)]
    return {"clients": clients, "rounds": [{"round": number, "clients": rounds[number]} for number in sorted(rounds)]}
