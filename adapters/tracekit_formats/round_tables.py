"""Tables of metrics, with a row for each round, or for each client in each round."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from tracekit.errors import TracekitError
from tracekit.format.encoding import DTYPES, shape_of
from tracekit.schema import ClientRound, Round
from tracekit.wording import listed
from tracekit_formats.names import folded, is_private, is_statistic, is_total, role_of, split_of, splits_in
from tracekit_formats.options import Document
from tracekit_formats.sheet import (
    Floats,
    Row,
    Sheet,
    cells_in,
    distinct,
    holds_text,
    is_number,
    is_whole,
    require_rows,
    where_advice,
)

log = logging.getLogger("tracekit")
_STATES: Sequence[str] = ("phase", "status")
_PERCENT = ("pct", "percent", "percentage")
_GROUPS = {
    "central": "central|centralized|centralised|test|global|server",
    "train": "train|training|fit",
    "evaluate": "evaluate|eval|val|valid|validation|federated|distributed",
}


def _number_fields(model: type[BaseModel]) -> dict[str, str]:
    return {folded(name): name for name, field in shape_of(model).members.items() if field.kind in DTYPES}


_ROUND_FIELDS = _number_fields(Round)
_CLIENT_FIELDS = _number_fields(ClientRound) | {"num examples": "weight"}


def round_column(sheet: Sheet, head: Sequence[Row]) -> int | None:
    """The column that numbers the rounds. With no clients, an `epoch` that goes up from row to row does."""
    found = sheet.with_role("round")
    titles = list(map(folded, sheet.titles))
    if found is not None or "epoch" not in titles or sheet.options.client_column or sheet.client_column() is not None:
        return found
    epoch = titles.index("epoch")
    cells = [row.cells[epoch] for row in head]
    rises = all(map(str.isdecimal, cells)) and int(cells[0]) < int(cells[-1])
    if not rises or (epoch and holds_text(head, 0)):
        return None
    log.info("Each %r is taken for a round.", sheet.titles[epoch])
    return epoch


def read_round_table(sheet: Sheet, title: str) -> Document:
    """The metrics by round, and by client if it has clients. `title` is that of the rounds' column."""
    sheet = _widened(sheet)
    number = sheet.titles.index(title)
    rows = [row for row in sheet.rows if not (is_total(row.first_filled()) or is_statistic(row.first_filled()))]
    require_rows(rows)
    client = sheet.with_role("client", sheet.options.client_column)
    if client is None and "phase" in map(folded, sheet.titles):
        client = sheet.client_column()
    others = [column for column, title in enumerate(sheet.titles) if title and role_of(title) != "id"]
    others = [column for column in others if column not in (number, client)]
    words = {folded(sheet.titles[column]): column for column in others if holds_text(rows, column)}
    metrics = [column for column in others if column not in words.values() and not sheet.filtered(column)]
    if private := sorted({column for column in metrics if is_private(sheet.titles[column])} - sheet.kept):
        names = listed([sheet.titles[column] for column in private], 8)
        log.info("Left out the ids and ages: %s. Keep a metric among them with --keep-column.", names)
        metrics = [column for column in metrics if column not in private]
    for column in metrics:
        _mark_percentages(sheet, rows, column)
    values, given = sheet.numbers(rows, [number, *metrics], counts=False)
    sheet.require(rows, [number], is_whole(values[:, 0]), "is not a round's number")
    numbers = values[:, 0].astype(int)
    values, given = values[:, 1:], given[:, 1:]
    states = {name: words.pop(name) for name in _STATES if client is not None and name in words}
    if words:
        log.info("Left out the columns of text: %s.", listed([sheet.titles[column] for column in words.values()], 8))
    titles = [sheet.titles[column] for column in metrics]
    if client is not None:
        _refuse_setting(sheet, rows, number, client, titles, values[given])
        return _by_client(rows, numbers.tolist(), client, states, titles, values, given)

    order = np.argsort(numbers, kind="stable")
    twice = np.flatnonzero(np.diff(numbers[order]) == 0)
    if twice.size:
        one, other = order[twice[0] : twice[0] + 2]
        raise TracekitError(
            f"lines {rows[one].line} and {rows[other].line} are both round {numbers[one]}. "
            f"If it holds several runs or splits, choose one, as with {where_advice(sheet, rows, [number], others)}."
        )
    # In the rows of one split, `accuracy` is that split's.
    constants = (rows[0].cells[column] for column in words.values() if len(cells_in(rows, column)) == 1)
    split = next(filter(split_of, constants), "")
    return _by_round(numbers[order].tolist(), _metric_names(titles, split), values[order], given[order])


def _by_round(numbers: list[int], names: dict[str, tuple[str, str]], values: Floats, given: NDArray) -> Document:
    rounds: list[Document] = [{"round": number, "metrics": {}} for number in numbers]
    for (title, (group, name)), column, known in zip(names.items(), values.T, given.T, strict=True):
        field = _ROUND_FIELDS.get(folded(title))
        if "loss" in name and _diverged(known, values):
            log.info("%r is empty from round %s on, which is taken for NaN.", title, numbers[known.sum()])
            known[:] = True
        for place in np.flatnonzero(known).tolist():
            target = rounds[place] if field else rounds[place]["metrics"].setdefault(group, {})
            target[field or name] = float(column[place])
    return {"clients": [], "rounds": rounds}


def _diverged(known: NDArray, values: Floats) -> bool:
    """Whether a loss stops for good, and from there another metric stands still. Writers leave NaN empty."""
    last = int(known.sum())
    if not (1 < last < len(known) - 1 and known[:last].all()):
        return False
    return bool(((values[last:] == values[-1]).all(0) & (values[:last] != values[-1]).any(0)).any())


def _by_client(
    rows: Sequence[Row],
    numbers: list[int],
    client: int,
    states: dict[str, int],
    titles: list[str],
    values: Floats,
    given: NDArray,
) -> Document:
    rounds: dict[int, list[Document]] = {}
    fields = [_CLIENT_FIELDS.get(folded(title)) for title in _metric_names(titles)]
    for row, number, cells, known in zip(rows, numbers, values.tolist(), given.tolist(), strict=True):
        if not row.cells[client]:
            raise TracekitError(f"line {row.line} names no client. Fill it in or remove it.")
        entry: Document = {name: row.cells[column].lower() for name, column in states.items() if row.cells[column]}
        entry |= {"id": row.cells[client], "metrics": {}}
        for title, field, value, is_known in zip(titles, fields, cells, known, strict=True):
            if is_known and not field:
                entry["metrics"][title] = value
            elif field and not math.isnan(value):
                entry[field] = value
        rounds.setdefault(number, []).append(entry)
    clients = [{"id": name} for name in dict.fromkeys(row.cells[client] for row in rows)]
    return {"clients": clients, "rounds": [{"round": number, "clients": rounds[number]} for number in sorted(rounds)]}


def _refuse_setting(
    sheet: Sheet, rows: Sequence[Row], number: int, client: int, titles: Sequence[str], values: Floats
) -> None:
    """Refuse a table with one row a client, in which `rounds` may say how long it trained, beside its counts."""
    if distinct(rows, client) < len(rows) or number in sheet.kept or sheet.filtered(number):
        return
    like_counts = values.size > 1 and is_whole(values).all() and not _CLIENT_FIELDS.keys() & map(folded, titles)
    if folded(sheet.titles[number]).endswith("rounds") or (like_counts and distinct(rows, number) == 1):
        raise TracekitError(
            f"each client has one row, so {sheet.titles[number]!r} could be a setting. "
            f"If the other columns count samples, pass --ignore-column {sheet.typed(number)}. "
            f"If they are metrics, pass --keep-column {sheet.typed(number)}."
        )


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


def _mark_percentages(sheet: Sheet, rows: Sequence[Row], column: int) -> None:
    """Give the sign in a title such as `Accuracy (%)` to each of its numbers, so that they are read as fractions."""
    in_title = _in_percent(sheet.titles[column])
    if not in_title and not any("%" in row.cells[column] for row in rows):
        return
    for row in rows:
        text = row.cells[column]
        if text[-1:].isdigit() and is_number(text):
            if not in_title and text.strip("0.,"):
                raise TracekitError(f"{sheet.place(row, column)}: {text!r} stands among percentages. Add its sign.")
            row.cells[column] += "%"


def _in_percent(title: str) -> bool:
    """Whether the title gives percent as its unit. In `95% CI` the sign belongs to the number.

    >>> [_in_percent(title) for title in ("% accuracy", "acc_pct", "top1%", "95% CI", "central.acc_pct")]
    [True, True, True, False, False]
    """
    if re.search(r"(?<![0-9])%|%[\])]?$", title):
        return True
    return title.partition(".")[0] not in _GROUPS and any(word in _PERCENT for word in folded(title).split())


def _metric_names(titles: Sequence[str], split: str = "") -> dict[str, tuple[str, str]]:
    """Each title's group and name. Titles that would get the same name keep their own."""
    if len(set(titles)) < len(titles):
        raise TracekitError(f"two of its columns are called {max(titles, key=titles.count)!r}. Rename one.")
    names = [_metric_name(f"{split} {title}" if split and not splits_in(title) else title) for title in titles]
    return {
        title: name if names.count(name) == 1 else (name[0], title) for title, name in zip(titles, names, strict=True)
    }


def _metric_name(title: str) -> tuple[str, str]:
    """The group and name of a round metric, spelled as a replay would, so that the two can be compared.

    >>> _metric_name("Test Acc (%)"), _metric_name("train_loss"), _metric_name("train.train_loss")
    (('central', 'accuracy'), ('train', 'loss'), ('train', 'train_loss'))
    """
    group, dot, rest = title.partition(".")
    if dot and group in _GROUPS:
        return group, rest
    words = ["accuracy" if word == "acc" else word for word in folded(title).split() if word not in _PERCENT] or [title]
    for group, pattern in _GROUPS.items():
        for word in (words[0], words[-1]):
            if len(words) > 1 and re.fullmatch(pattern, word):
                words.remove(word)
                return group, "_".join(words)
    return "central", "_".join(words)
