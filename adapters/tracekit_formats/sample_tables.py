"""Tables with one row a sample, or one row for a client's samples of one label. Only counts reach the trace."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter

from tracekit.errors import TracekitError
from tracekit.wording import counted, listed
from tracekit_formats.label_counts import UNSURE, client_with, instead_of_classes, join_splits, missing_labels, pooled
from tracekit_formats.names import (
    are_serial,
    folded,
    in_series,
    is_age,
    is_identifier,
    is_measure,
    is_private,
    is_sample_title,
    is_size_title,
    is_total,
    label_in,
    natural,
    refuse_case_twins,
    role_of,
    split_of,
)
from tracekit_formats.options import Document
from tracekit_formats.sheet import (
    IF_SAMPLES,
    NAME_CLIENTS,
    Row,
    Sheet,
    cells_in,
    check_totals,
    distinct,
    holds_text,
    identifies_rows,
    is_row_number,
    is_whole,
    require_rows,
    setting_values,
    where_advice,
)

log = logging.getLogger("tracekit")
_COUNTS = ("count", "counts", "n", "samples", "num samples", "num examples")
_LABELS_OR_COUNTS = ("y", "target", "labels", "classes")
_Splits = dict[str, dict[str, Counter[str]]]
"""Samples by split, client and label. Where there is no such column, the split or the label is ""."""


@dataclass
class _SampleTable:
    """A sheet, what each of its columns is for, and its rows once they are read."""

    sheet: Sheet
    head: Sequence[Row]
    client: int
    label: int | None
    split: int | None
    count: int | None
    settings: dict[str, int]
    rows: list[Row] = field(default_factory=list)
    """The first row of each kind, so that memory does not grow with the samples."""
    repeats: list[int] = field(default_factory=list)
    """How many rows there are of each kind."""

    def keys(self) -> list[int]:
        """The columns that the samples are counted by."""
        return [column for column in (self.client, self.label, self.split) if column is not None]

    def others(self) -> list[int]:
        """The columns with no known job, other than empty ones and row numbers."""
        used = {*self.keys(), *self.settings.values(), self.count}
        return [
            column
            for column, title in enumerate(self.sheet.titles)
            if column not in used
            and any(cells_in(self.head, column))
            and not (column < max(self.keys()) and is_row_number(self.head, column))
            and (title or column)
        ]


def read_sample_table(sheet: Sheet, head: Sequence[Row], label: int | None, split: int | None) -> Document:
    """The clients' label counts or, with no `label` column, their volumes. `head` is the first rows."""
    alone = sheet.said_none(sheet.options.client_column)
    if alone:
        sheet, head = _with_one_client(sheet).peek()
    table = _find_columns(sheet, head, label, split)
    if label is None and not sheet.options.label_column:
        _refuse_unnamed_labels(table)
    private = {column for column in table.others() if is_private(sheet.titles[column])}
    _read_rows(table, sheet.rows if label is None else _watching(sheet.rows, label, private))
    if table.count is None and label is not None and not sheet.options.count_column:
        table.count = _find_counts(table)
    totals = [] if table.count is None else _take_total_rows(table)
    require_rows(table.rows)
    _refuse_counts_as_labels(table)
    if table.count is None:
        _refuse_people(table)
        splits = _count(table, table.repeats)
        each = "one sample"
    else:
        splits = _add_up(table, table.count, totals)
        each = f"as many samples as its {sheet.titles[table.count]!r} says"
    if not sheet.options.case_sensitive:
        refuse_case_twins("clients", {name for held in splits.values() for name in held})
    labelled = set() if label is None else _keep_classes(sheet, splits, label, _given_away(table, label, private))
    having = f" with the label in {sheet.titles[label]!r}" if label is not None and labelled else ""
    whose = "one client" if alone else f"the client in {sheet.titles[table.client]!r}"
    log.info("Each row is %s, of %s%s.", each, whose, having)
    found = {value: _clients(held, labelled=value in labelled) for value, held in splits.items()}
    clients = found[""] if split is None else join_splits(sheet, split, found)
    _add_settings(table, clients)
    return {"clients": sorted(clients, key=lambda client: natural(client["id"]))}


# Which column is which


def _with_one_client(sheet: Sheet) -> Sheet:
    title = "(the client)"
    rows = (Row(line, [*cells, "0"]) for line, cells in sheet.rows)
    return Sheet([*sheet.titles, title], rows, sheet.delimiter, replace(sheet.options, client_column=title))


def _find_columns(sheet: Sheet, head: Sequence[Row], label: int | None, split: int | None) -> _SampleTable:
    """The table with the columns that its titles and the options show."""
    options = sheet.options
    client = sheet.with_role("client", options.client_column)
    count = None
    if options.count_column is None:
        if label is not None or options.label_column:
            count = next((c for c, title in enumerate(sheet.titles) if folded(title) in _COUNTS and c != label), None)
    elif not sheet.said_none(options.count_column):
        count = sheet.named(options.count_column, "--count-column")
    # Beside counts, `id` is the client's. In a list of samples it would be the sample's.
    if client is None and count is not None:
        client = sheet.client_column()
    if client is None or client == label:
        raise TracekitError(
            f"none of its columns ({listed(sheet.titles, 20)}) is known to hold clients. {NAME_CLIENTS.format('')}"
        )
    found = {role: sheet.with_role(role) for role in ("batch_size", "epochs")}
    settings = {role: column for role, column in found.items() if column is not None}
    return _SampleTable(sheet, head, client, label, split, count, settings)


def _refuse_unnamed_labels(table: _SampleTable) -> None:
    """Refuse to take rows for samples without labels, if a column is left that could hold labels or counts."""
    sheet, head = table.sheet, table.head
    keys, others = table.keys(), table.others()
    naming = [
        column for column in range(len(sheet.titles)) if column not in keys and _tells_rows_apart(sheet, head, column)
    ]
    # Text such as `train_0`, which follows from the client and the split, tells nothing more.
    unexplained = [
        column
        for column in others
        if column not in naming
        and not (naming and holds_text(head, column) and distinct(head, *keys, column) == distinct(head, *keys))
    ]
    if not unexplained and (naming or not (table.settings or table.count)):
        return
    name, times = Counter(row.cells[table.client] for row in head).most_common(1)[0]
    problem = f"the client {name!r} stands more than once." if times > 1 else "its clients have several rows."
    words = [column for column in others if holds_text(head, column) and not is_private(sheet.titles[column])]
    sizes = [title for title in sheet.titles if folded(title) in _COUNTS or is_size_title(title)]
    if words and sizes:
        guess = f" {sheet.typed(words[0])}" if len(words) == 1 else ""
        raise TracekitError(f"{problem} Name the labels that {sizes[0]!r} counts, with --label-column{guess}.")
    titles = listed([sheet.titles[column] for column in unexplained], 12)
    raise TracekitError(
        f"{problem} {IF_SAMPLES} Its other columns are {titles}. "
        f"If it holds several runs or times, choose one, as with {where_advice(sheet, head, keys, others)}."
    )


def _tells_rows_apart(sheet: Sheet, head: Sequence[Row], column: int) -> bool:
    """Whether the column identifies or numbers the rows, or has too many different texts for them to be labels."""
    if identifies_rows(sheet, head, column) or (len(head) > 2 and is_row_number(head, column)):
        return True
    return distinct(head, column) == len(head) and holds_text(head, column) and (len(head) >= 20 or not column)


def _find_counts(table: _SampleTable) -> int | None:
    """The column of counts, under any title. It shows in that no client has a label twice, as samples would."""
    sheet, head, repeats = table.sheet, table.head, table.repeats
    others = [column for column in table.others() if not _is_remark(table, column)]
    numbers = [column for column in others if not holds_text(head, column) and not is_private(sheet.titles[column])]
    numbers = [column for column in numbers if role_of(sheet.titles[column]) != "id"]
    if not numbers or not repeats:
        return None
    titled = [column for column in numbers if is_size_title(sheet.titles[column])]
    likely = titled or [column for column in numbers if not _describes_samples(sheet, head, column)]
    unique = max(repeats) == 1
    clients = distinct(head, table.client)
    about_client = distinct(head, table.client, numbers[-1]) == clients
    if any(identifies_rows(sheet, head, column) for column in others if column not in numbers):
        if not (unique and (titled or (likely and len(head) >= 2 * max(clients, 2)))):
            return None
    elif unique and len(likely) == 1 and (titled or (len(others) == 1 and not about_client)):
        return likely[0]
    headings = {column for column in others if _is_heading(table, column)}
    if headings and not unique:
        numbers = [column for column in numbers if headings != {column}]
    no_labels = table.label is not None and not any(cells_in(head, table.label))
    if numbers and (headings or no_labels or 4 * len(repeats) >= 3 * sum(repeats)):
        though = ", though it is the same in all of a client's rows" if about_client and clients < len(head) else ""
        raise TracekitError(
            f"its rows could be samples, or the column {sheet.titles[(likely or numbers)[-1]]!r} could count them"
            f"{though}. Name the counts with --count-column, or pass --count-column none if each row is one sample."
        )
    return None


def _is_remark(table: _SampleTable, column: int) -> bool:
    """Whether the column is text that is mostly empty, or that follows from the client or from the label."""
    head, keys = table.head, table.keys()
    if not holds_text(head, column):
        return False
    if 2 * sum(bool(row.cells[column]) for row in head) <= len(head):
        return True
    return any(distinct(head, key, column) == distinct(head, key) <= len(head) / 2 for key in keys)


def _describes_samples(sheet: Sheet, head: Sequence[Row], column: int) -> bool:
    """Whether the column holds years or measurements."""
    years = all(re.fullmatch("(?:19|20)[0-9]{2}", row.cells[column]) for row in head)
    return years or is_measure(sheet.titles[column])


def _is_heading(table: _SampleTable, column: int) -> bool:
    """Whether the column is one more heading of a table of counts, as `year` is beside a client and a label."""
    head, repeats = table.head, table.repeats
    if distinct(head, column, *table.keys()) < len(head):
        return False
    return max(repeats) <= distinct(head, column) <= 1.5 * sum(repeats) / len(repeats)


def _refuse_counts_as_labels(table: _SampleTable) -> None:
    """Refuse a column such as `y` or `classes` that has one number for each client, since that may be a count."""
    sheet, label = table.sheet, table.label
    if label is None or sheet.options.label_column or folded(sheet.titles[label]) not in _LABELS_OR_COUNTS:
        return
    if sum(table.repeats) == distinct(table.rows, table.client) and not holds_text(table.rows, label):
        raise TracekitError(
            f"each client has one row, so {sheet.titles[label]!r} could hold counts or labels. "
            "For labels, name it with --label-column. "
            "Otherwise call it `distinct_labels`, or give it the full name of the label that it counts."
        )


def _refuse_people(table: _SampleTable) -> None:
    """Refuse clients that have about one row each, since a bank's or a clinic's clients are people."""
    sheet, client = table.sheet, table.client
    names, samples = cells_in(table.rows, client), sum(table.repeats)
    hardly_repeat = samples > 1 and len(names) > 0.9 * samples
    if hardly_repeat and (len(names) >= 10 or are_serial(names)) and client not in sheet.kept:
        raise TracekitError(
            f"the column {sheet.titles[client]!r} hardly ever repeats, so it could name people or samples. "
            f"{NAME_CLIENTS.format('')} If each client does have one sample, pass --keep-column {sheet.typed(client)}."
        )


# Counting


def _read_rows(table: _SampleTable, rows: Iterable[Row]) -> None:
    """Fill in the table's `rows` and `repeats`."""
    repeats: Counter[object] = Counter()
    first: dict[object, Row] = {}
    client, label = table.client, table.label
    pick = itemgetter(*table.keys(), *table.settings.values(), *{table.count} - {None})
    for row in rows:
        if row.cells[client]:
            kind = pick(row.cells)
            repeats[kind] += 1
            first.setdefault(kind, row)
        elif not is_total(row.first_filled()):
            place = table.sheet.place(row, client)
            raise TracekitError(f"{place} is empty. Fill it in, or leave such rows out with --where.")
    for kind, row in first.items():
        # A totals row names no label. Among samples without labels, it would pass for a client with one sample.
        may_be_totals = repeats[kind] == 1 if label is None else not row.cells[label]
        if not (may_be_totals and is_total(row.cells[client])):
            table.rows.append(row)
            table.repeats.append(repeats[kind])


def _take_total_rows(table: _SampleTable) -> list[Row]:
    """Take out the rows of clients such as `Total`, and return them."""
    rows, client = table.rows, table.client
    names = set(filter(is_total, cells_in(rows, client)))
    table.repeats = [times for row, times in zip(rows, table.repeats, strict=True) if row.cells[client] not in names]
    table.rows = [row for row in rows if row.cells[client] not in names]
    return [row for row in rows if row.cells[client] in names]


def _count(table: _SampleTable, sizes: Sequence[int]) -> _Splits:
    """The samples, where each of the table's rows stands for that many."""
    label, split = table.label, table.split
    names = {} if label is None else {cell: label_in(cell) for cell in cells_in(table.rows, label)}
    splits: _Splits = defaultdict(lambda: defaultdict(Counter))
    for (_, cells), size in zip(table.rows, sizes, strict=True):
        counts = splits["" if split is None else cells[split]][cells[table.client]]
        counts["" if label is None else names[cells[label]]] += size
    return splits


def _add_up(table: _SampleTable, count: int, totals: Sequence[Row]) -> _Splits:
    """The samples that the column `count` gives, without sums of them, and checked against the rows of `totals`."""
    sheet, rows = table.sheet, table.rows
    if distinct(rows, *table.keys()) != sum(table.repeats):
        _refuse_repeated_counts(table, count)
    values, _ = sheet.numbers(rows, [count])
    sheet.require(rows, [count], is_whole(values), "is not a count. If rows are samples, use --count-column none")
    sizes = values[:, 0].astype(int).tolist()
    splits = _count(table, [size * times for size, times in zip(sizes, table.repeats, strict=True)])
    dropped = _drop_sum_labels([counts for held in splits.values() for counts in held.values()])
    for held in splits.values():
        _drop_sum_client(held)
    totals = [row for row in totals if table.label is None or row.cells[table.label] not in dropped]
    check_totals(sheet, totals, [count], sum(counts.total() for held in splits.values() for counts in held.values()))
    return splits


def _refuse_repeated_counts(table: _SampleTable, count: int) -> None:
    """Refuse counts by year or by sex, unless --count-column asks to add them up and none of them is a total."""
    sheet, others = table.sheet, table.others()
    problem = f"a client has several counts of one kind in {sheet.titles[count]!r}."
    for column in others:
        for row in table.head:
            if is_total(row.cells[column]):
                raise TracekitError(f"{problem} Some are totals, which {sheet.where(row, column)} takes alone.")
    if not sheet.options.count_column:
        raise TracekitError(
            f"{problem} To add them up, pass --count-column {sheet.typed(count)}. "
            f"Or choose rows, as with {where_advice(sheet, table.head, table.keys(), others)}."
        )


def _drop_sum_labels(clients: Sequence[Counter[str]]) -> list[str]:
    """Take out each label that is the sum of every client's others, and return their names."""
    sizes = [counts.total() for counts in clients]
    labels = list(dict.fromkeys(name for counts in clients for name in counts))
    dropped = []
    for name in labels:
        # `ALL` may also be a diagnosis, and any label may by chance be half of one client's samples.
        if not is_total(name) and name not in clients[0]:
            continue
        held = [(counts, size) for counts, size in zip(clients, sizes, strict=True) if name in counts]
        if not all(2 * counts[name] == size for counts, size in held):
            if is_total(name) and "total" in folded(name).split():
                raise TracekitError(
                    f"the label {name!r} is not the sum of each client's others. Correct or remove its rows."
                )
            continue
        real_sums = {size for counts, size in held if len(+counts) > 2}
        if is_total(name) or (len(real_sums) > 1 and not in_series(name, labels)):
            log.info("Left out the label %r, which is the sum of the others.", name)
            dropped.append(name)
            for counts in clients:
                del counts[name]
    return dropped


def _drop_sum_client(held: dict[str, Counter[str]]) -> None:
    """Take out a first or last client that is the sum of the others, if that can hardly be chance."""
    names, total = list(held), pooled(held.values())
    for name in (names[-1], names[0]) if len(names) > 2 else ():
        if held[name] + held[name] != total or in_series(name, names):
            continue
        holders = Counter(label for counts in held.values() for label in +counts)
        if len({total[label] for label, count in holders.items() if count > 2}) > 1:
            log.info("Left out the client %r, which is the sum of the others.", name)
            del held[name]
            return


# What reaches the trace


def _watching(rows: Iterable[Row], label: int, private: set[int]) -> Iterator[Row]:
    """The same rows. As they pass, `private` loses each column whose value does not follow from the label."""
    first: dict[str, list[str]] = {}
    for row in rows:
        if private:
            cells = first.setdefault(row.cells[label], row.cells)
            private -= {column for column in private if cells[column] != row.cells[column]}
        yield row


def _given_away(table: _SampleTable, label: int, private: set[int]) -> str | None:
    """The title of a column of ages or ids that the labels would give away. A class's own id is not one."""
    rows = table.rows
    labels = distinct(rows, label)
    # A person is at one client, and a class at several.
    unshared = distinct(rows, label, table.client) == labels > distinct(rows, table.client) > 1
    for column in sorted(private):
        title = table.sheet.titles[column]
        copied = all(label_in(row.cells[column]) == label_in(row.cells[label]) for row in rows)
        paired = 2 < distinct(rows, column) == labels <= sum(table.repeats) / 2
        if (copied or paired) and (is_age(title) or is_sample_title(title) or (unshared and role_of(title) != "label")):
            return title
    return None


def _keep_classes(sheet: Sheet, splits: _Splits, label: int, given_away: str | None) -> set[str]:
    """The splits whose labels are classes. From those, the samples without a label are taken out."""
    title, kept = sheet.titles[label], label in sheet.kept
    by_split = {value: pooled(held.values()) for value, held in splits.items()}
    total = pooled(by_split.values())
    missing = {""} & total.keys() if kept else missing_labels(total)
    classes = {name: count for name, count in total.items() if name not in missing}
    kind = instead_of_classes(classes)
    if given_away:
        kind = f"the same as {given_away!r}"
    elif is_age(title):
        kind = "ages"
    elif is_identifier(title) and is_sample_title(title):
        kind = "identifiers"
    if kind and not kept:
        advice = "If they are classes, name the column with --keep-column. --label-column takes another."
        log.info("The column %r holds %s, so only the volumes are kept. %s", title, kind, advice)
        return set()
    if not sheet.options.case_sensitive:
        refuse_case_twins("labels", classes)
    unsure = [repr(name) for name in classes if name.lower() in UNSURE]
    if unsure and not kept:
        advice = f"If that means no label, choose the real ones with --where {sheet.typed(label)}=VALUE for each."
        log.info("Took %s in %r for a class. %s", listed(unsure, 3), title, advice)
    labelled = {value for value, counts in by_split.items() if counts.keys() - missing}
    if dropped := sum(by_split[value][name] for value in labelled for name in missing):
        spellings = listed(sorted(map(repr, missing)), 6)
        advice = "If those are labels, name the column with --keep-column."
        log.info("Left out %s with no label (%s in %r). %s", counted(dropped, "sample"), spellings, title, advice)
        for counts in (counts for value in labelled for counts in splits[value].values()):
            for name in missing:
                del counts[name]
    return labelled


def _clients(held: dict[str, Counter[str]], *, labelled: bool) -> list[Document]:
    if not labelled:
        return [{"id": name, "volume": counts.total()} for name, counts in held.items()]
    return [
        client_with(name, {label: counts[label] for label in sorted(counts, key=natural) if counts[label]})
        for name, counts in held.items()
    ]


def _add_settings(table: _SampleTable, clients: Sequence[Document]) -> None:
    """Give the clients the batch size and epochs of their training rows, which must agree."""
    sheet, rows = table.sheet, table.rows
    by_id = {client["id"]: client for client in clients}
    if table.split is not None:
        rows = [row for row in rows if split_of(row.cells[table.split]) == "train"] or rows
    for role, column in table.settings.items():
        values, _ = sheet.numbers(rows, [column])
        for row, value in zip(rows, setting_values(sheet, rows, role, column, values[:, 0]), strict=True):
            if value is not None and by_id.get(row.cells[table.client], {}).setdefault(role, value) != value:
                raise TracekitError(f"{sheet.place(row, column)} differs from that of the client's earlier rows.")
