"""Training and evaluation samples: the column that tells them apart, and their counts side by side."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.cells import Row
from tracekit_formats.columns import holds_text
from tracekit_formats.names import counts_samples, folded, is_measure, is_private, role_of, split_of, without_split
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet

log = logging.getLogger("tracekit")


def split_column(sheet: Sheet, head: Sequence[Row], taken: Collection[int | None]) -> int | None:
    """The column, other than those `taken`, whose values are such as `train` and `test`."""
    found, kept = [], sheet.kept()
    for column, title in enumerate(sheet.titles):
        if column in taken or column in kept:
            continue
        titled = re.fullmatch(r"split|is (?:train|test|val|valid)(?:ing)?", folded(title))
        if not titled and not any(split_of(row.cells[column]) for row in (head[0], head[-1], head[len(head) // 2])):
            continue
        values = {folded(value) for value in {row.cells[column] for row in head}}
        if all(map(split_of, values)) or (len(values) < 5 and values & {"train", "training", "test"}):
            found.append(column)
        elif titled and not sheet.filtered(column):
            raise _unknown(sheet, column, next(row.cells[column] for row in head if not split_of(row.cells[column])))
    found = [column for column in found if sheet.filtered(column)] or found
    if len(found) > 1:
        names = " or ".join(repr(sheet.titles[column]) for column in found)
        raise TracekitError(f"the split column could be {names}. Settle it with --ignore-column.")
    return found[0] if found else None


def stacked(sheet: Sheet, head: Sequence[Row], label: int | None) -> Sheet:
    """A table with columns such as `train` and `test`, or `train_cat` and `test_cat`, with a row for each split."""
    if sheet.options.count_column:
        return sheet
    parts: dict[str, dict[str, int]] = {}
    plain, totals, kept = list[int](), list[int](), sheet.kept()
    for column, title in enumerate(sheet.titles):
        split, rest = without_split(title)
        rest = "count" if not rest or role_of(rest) == "volume" or counts_samples(rest) or rest == "num" else rest
        if holds_text(head, column) or column in kept or not split or role_of(title) in ("batch_size", "epochs"):
            (totals if role_of(title) == "volume" else plain).append(column)
        elif parts.setdefault(split, {}).setdefault(rest, column) != column:
            return sheet
    names = list(dict.fromkeys(name for part in parts.values() for name in part))
    are_labels = label is None and len(names) > 1 and not any(is_private(name) or is_measure(name) for name in names)
    if len({split_of(split) for split in parts}) < 2 or not (names == ["count"] or are_labels):
        return sheet
    others = [column for column in plain if column not in (0, label, sheet.client_column())]
    if any(not holds_text(head, column) and role_of(sheet.titles[column]) is None for column in others):
        return sheet
    # A total of all splits belongs to none of them.
    for total in totals:
        cells = [[row.cells[column] for part in parts.values() for column in part.values()] for row in head]
        sums = [str(sum(int(cell) for cell in row if cell.isdecimal())) for row in cells]
        if sums != [row.cells[total] for row in head]:
            return sheet
    rows = (
        Row(line, [*(cells[c] for c in plain), split, *(cells[part[name]] if name in part else "0" for name in names)])
        for line, cells in sheet.rows
        for split, part in parts.items()
    )
    titles = [*(sheet.titles[column] for column in plain), "split", *names]
    options = replace(sheet.options, keep_columns=[*(sheet.options.keep_columns or ()), *names])
    return replace(sheet, titles=titles, rows=rows, options=options)


def _unknown(sheet: Sheet, column: int, value: str) -> TracekitError:
    title = sheet.titles[column]
    return TracekitError(
        f"the column {title!r} splits the samples, but {value!r} is neither train nor test. Choose the training rows "
        f"with --where {title}=VALUE, or take all rows with --ignore-column."
    )


def joined(sheet: Sheet, column: int, parts: dict[str, list[Document]]) -> list[Document]:
    """One list of clients, from those that each value of the split `column` has."""
    for value in parts:
        if not split_of(value):
            raise _unknown(sheet, column, value)
    training = [clients for value, clients in parts.items() if split_of(value) == "train"]
    held_out = [value for value in parts if split_of(value) == "evaluate"]
    # With no training rows beside them, these may be what the user picked to train on, or be `valid` in another sense.
    if not held_out or (not training and (sheet.filtered(column) or "test" not in map(folded, held_out))):
        return added(list(parts.values()))
    log.info("What is marked %s counts as evaluation samples.", listed([repr(value) for value in held_out], 5))
    return with_evaluation(added(training), [parts[value] for value in held_out])


def with_evaluation(training: list[Document], parts: Sequence[list[Document]]) -> list[Document]:
    """The clients in `training`, with the counts of `parts` as their evaluation counts."""
    clients = {client["id"]: client for client in training}
    counted = any(client.get("volume") is not None for client in training)
    labelled = not counted or any(client.get("label_counts") for client in training)
    held_out = {client["id"]: client for client in added(parts)}
    eval_labelled = labelled and any(client.get("label_counts") for client in held_out.values())
    # Whoever one side does not list has no samples there.
    for name in held_out:
        if name not in clients:
            nothing: Document = {"volume": 0, "label_counts": {} if labelled else None}
            clients[name] = {"id": name} | (nothing if counted else {})
    for name, client in clients.items():
        other = held_out.get(name, {"volume": 0, "label_counts": {}})
        stated = client.get("eval_volume")
        if stated is not None and name not in held_out:
            continue
        if stated not in (None, other.get("volume")):
            raise TracekitError(f"client {name!r} has {stated} evaluation samples, but also {other.get('volume')}.")
        client["eval_volume"] = other.get("volume")
        client["eval_label_counts"] = other.get("label_counts") if eval_labelled else None
    return list(clients.values())


def added(parts: Sequence[list[Document]]) -> list[Document]:
    """Each client once, with the samples of all its entries. A count that one of them lacks is unknown."""
    if len(parts) == 1:
        return parts[0]
    clients: dict[str, Document] = {}
    for entry in (entry for part in parts for entry in part):
        client = clients.setdefault(entry["id"], entry)
        if client is not entry:
            volumes = [each.get("volume") for each in (client, entry)]
            labelled = all(each.get("label_counts") is not None for each in (client, entry))
            client["volume"] = None if None in volumes else client["volume"] + entry["volume"]
            counts: Counter[str] = Counter(client.get("label_counts")) + Counter(entry.get("label_counts"))
            client["label_counts"] = dict(counts) if labelled else None
    return list(clients.values())
