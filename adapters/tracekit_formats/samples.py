"""Tables with one row a sample, or one row for a client's samples of one label."""

import logging
import re
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter

from tracekit.errors import TracekitError
from tracekit.wording import counted, listed
from tracekit_formats.cells import Row
from tracekit_formats.classes import UNSURE, instead_of_classes, missing_labels
from tracekit_formats.columns import (
    holds_text,
    identifies_rows,
    is_whole,
    numbers_in,
    numbers_rows,
    profile_values,
    require,
    where_advice,
)
from tracekit_formats.doubts import FOR_CLIENTS, FOR_SAMPLES
from tracekit_formats.matrices import client_with
from tracekit_formats.names import (
    are_serial,
    counts_samples,
    folded,
    is_age,
    is_identifier,
    is_measure,
    is_private,
    is_total,
    label_in,
    named_alike,
    names_samples,
    natural,
    refuse_case_twins,
    role_of,
    split_of,
)
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet
from tracekit_formats.splits import joined
from tracekit_formats.summaries import check_totals

log = logging.getLogger("tracekit")
_COUNTS = ("count", "counts", "n", "samples", "num samples", "num examples")
_ALSO_COUNTS = ("y", "target", "labels", "classes")
Holdings = dict[str, Counter[str]]
"""Samples by client and label."""


@dataclass
class _Columns:
    client: int
    label: int | None
    split: int | None
    count: int | None
    settings: dict[str, int]

    def grouping(self) -> list[int]:
        """The columns whose values make a row's samples different from another's."""
        return [column for column in (self.client, self.label, self.split) if column is not None]

    def others(self, sheet: Sheet, head: Sequence[Row]) -> list[int]:
        """The columns with no known job, other than empty ones and row numbers."""
        used = {*self.grouping(), *self.settings.values(), self.count}
        return [
            column
            for column, title in enumerate(sheet.titles)
            if column not in used
            and any(row.cells[column] for row in head)
            and not (column < max(self.grouping()) and numbers_rows(head, column))
            and (title or column)
        ]


def read_samples(sheet: Sheet, head: Sequence[Row], label: int | None, split: int | None) -> Document:
    """`head` is the first rows. With no `label` column, it gives volumes."""
    alone = sheet.said_none(sheet.options.client_column)
    if alone:
        sheet, head = _with_one_client(sheet).peek(len(head))
    columns = _find_columns(sheet, label, split)
    if label is None and not sheet.options.label_column:
        _refuse_unnamed_labels(sheet, head, columns)
    twins = {column for column in columns.others(sheet, head) if is_private(sheet.titles[column])}
    watched = sheet.rows if label is None else _watching(sheet.rows, label, twins)
    rows, repeats = _distinct_rows(replace(sheet, rows=watched), columns)
    if columns.count is None and label is not None and not sheet.options.count_column:
        columns.count = _find_counts(sheet, head, columns, repeats)
    totals = []
    if columns.count is not None:
        names = set(filter(is_total, {row.cells[columns.client] for row in rows}))
        totals = [row for row in rows if row.cells[columns.client] in names]
        repeats = [times for row, times in zip(rows, repeats, strict=True) if row.cells[columns.client] not in names]
        rows = [row for row in rows if row.cells[columns.client] not in names]
    if not rows:
        raise TracekitError("it has a header and no rows.")
    _refuse_counts_as_labels(sheet, rows, sum(repeats), columns)
    if columns.count is None:
        _refuse_people(sheet, rows, sum(repeats), columns.client)
    else:
        _refuse_repeated_counts(sheet, head, rows, repeats, columns)

    parts = _count(sheet, rows, repeats, columns)
    if columns.count is not None:
        _drop_totals(sheet, parts, totals, columns)
    if not sheet.options.case_sensitive:
        refuse_case_twins("clients", {name for held in parts.values() for name in held})
    labelled = _keep_classes(sheet, parts, columns, _private_twin(sheet, rows, sum(repeats), columns, twins))
    each = "one sample" if columns.count is None else f"as many samples as its {sheet.titles[columns.count]!r} says"
    having = "" if label is None or not labelled else f" with the label in {sheet.titles[label]!r}"
    whose = "one client" if alone else f"the client in {sheet.titles[columns.client]!r}"
    log.info("Each row is %s, of %s%s.", each, whose, having)
    found = {value: _clients(held, labelled=value in labelled) for value, held in parts.items()}
    clients = found[""] if split is None else joined(sheet, split, found)
    _add_settings(sheet, rows, columns, clients)
    return {"clients": sorted(clients, key=lambda client: natural(client["id"]))}


def _with_one_client(sheet: Sheet) -> Sheet:
    title = "(the client)"
    rows = (Row(line, [*cells, "0"]) for line, cells in sheet.rows)
    return Sheet([*sheet.titles, title], rows, sheet.delimiter, replace(sheet.options, client_column=title))


def _watching(rows: Iterable[Row], label: int, twins: set[int]) -> Iterator[Row]:
    """The same rows. As they pass, `twins` loses each column whose value does not follow from the label."""
    first: dict[str, list[str]] = {}
    for row in rows:
        if twins:
            cells = first.setdefault(row.cells[label], row.cells)
            twins -= {column for column in twins if cells[column] != row.cells[column]}
        yield row


def _private_twin(sheet: Sheet, rows: Sequence[Row], samples: int, columns: _Columns, twins: set[int]) -> str | None:
    """The title of a column of ages or ids that the labels would give away. A class's own id is not one."""
    if (label := columns.label) is None:
        return None
    labels, clients = (len({row.cells[column] for row in rows}) for column in (label, columns.client))
    # A person is at one client, and a class at several.
    unshared = len({(row.cells[label], row.cells[columns.client]) for row in rows}) == labels > clients > 1
    for column in sorted(twins):
        title = sheet.titles[column]
        copied = all(label_in(row.cells[column]) == label_in(row.cells[label]) for row in rows)
        paired = 2 < len({row.cells[column] for row in rows}) == labels <= samples / 2
        if (copied or paired) and (is_age(title) or names_samples(title) or (unshared and role_of(title) != "label")):
            return title
    return None


def _find_columns(sheet: Sheet, label: int | None, split: int | None) -> _Columns:
    options = sheet.options
    client = sheet.with_role("client", options.client_column, "--client-column")
    if options.count_column is None:
        titled = (place for place, title in enumerate(sheet.titles) if folded(title) in _COUNTS and place != label)
        count = next(titled, None) if label is not None or options.label_column else None
    elif sheet.said_none(options.count_column):
        count = None
    else:
        count = sheet.named(options.count_column, "--count-column")
    # Beside counts, `id` is the client's. In a list of samples it would be the sample's.
    client = sheet.client_column() if client is None and count is not None else client
    if client is None or client == label:
        raise TracekitError(
            f"none of its columns ({listed(sheet.titles, 20)}) is known to hold clients. {FOR_CLIENTS.format('')}"
        )
    settings = {role: column for role in ("batch_size", "epochs") if (column := sheet.with_role(role)) is not None}
    return _Columns(client, label, split, count, settings)


def _refuse_unnamed_labels(sheet: Sheet, head: Sequence[Row], columns: _Columns) -> None:
    """Rows are samples without labels only if each has a name of its own, and no column is left that could be one."""
    others = columns.others(sheet, head)
    keys = itemgetter(*columns.grouping())
    groups = len({keys(row.cells) for row in head})
    naming = [
        column
        for column in range(len(sheet.titles))
        if column not in columns.grouping()
        and (identifies_rows(sheet, head, column) or _names_rows(sheet, head, column))
    ]
    # Text such as `train_0`, which follows from the client and the split, tells nothing more.
    unexplained = [
        column
        for column in others
        if column not in naming
        and not (
            naming
            and holds_text(head, column)
            and len({(keys(row.cells), row.cells[column]) for row in head}) == groups
        )
    ]
    if not unexplained and (naming or not (columns.settings or columns.count)):
        return
    names = Counter(row.cells[columns.client] for row in head)
    name, times = names.most_common(1)[0]
    problem = f"the client {name!r} stands more than once." if times > 1 else "its clients have several rows."
    words = [column for column in others if holds_text(head, column) and not is_private(sheet.titles[column])]
    sizes = [title for title in sheet.titles if folded(title) in _COUNTS or counts_samples(title)]
    if words and sizes:
        guess = f" {sheet.typed(words[0])}" if len(words) == 1 else ""
        raise TracekitError(f"{problem} Name the labels that {sizes[0]!r} counts, with --label-column{guess}.")
    titles = listed([sheet.titles[column] for column in unexplained], 12)
    where = where_advice(sheet, head, columns.grouping(), others)
    raise TracekitError(
        f"{problem} {FOR_SAMPLES} Its other columns are {titles}. "
        f"If it holds several runs or times, choose one, as with {where}."
    )


def _names_rows(sheet: Sheet, head: Sequence[Row], column: int) -> bool:
    """Whether the column numbers the rows, or has too many different texts for them to be labels."""
    if len({row.cells[column] for row in head}) < len(head):
        return False
    return (len(head) > 2 and numbers_rows(head, column)) or (
        holds_text(head, column) and (len(head) >= 20 or not column)
    )


def _distinct_rows(sheet: Sheet, columns: _Columns) -> tuple[list[Row], list[int]]:
    """The first row of each kind, and how many there are of it. So memory does not grow with the samples."""
    repeats: Counter[object] = Counter()
    first: dict[object, Row] = {}
    client = columns.client
    pick = itemgetter(*columns.grouping(), *columns.settings.values(), *{columns.count} - {None})
    for row in sheet.rows:
        if not row.cells[client]:
            if is_total(next(filter(None, row.cells), "")):
                continue
            raise TracekitError(
                f"{sheet.place(row, client)} is empty. Fill it in, or leave such rows out with --where."
            )
        repeats[key := pick(row.cells)] += 1
        first.setdefault(key, row)
    # A totals row names no label. Among samples without labels, it would pass for a client with one.
    summaries = [
        key
        for key, row in first.items()
        if (repeats[key] == 1 if columns.label is None else not row.cells[columns.label])
        and is_total(row.cells[client])
    ]
    for key in summaries:
        del first[key], repeats[key]
    return list(first.values()), list(repeats.values())


def _find_counts(sheet: Sheet, head: Sequence[Row], columns: _Columns, repeats: Sequence[int]) -> int | None:
    """The column of counts, under any title. It shows in that no client has a label twice, as samples would."""
    others = [column for column in columns.others(sheet, head) if not _is_remark(head, columns, column)]
    numbers = [column for column in others if not holds_text(head, column) and not is_private(sheet.titles[column])]
    numbers = [column for column in numbers if role_of(sheet.titles[column]) != "id"]
    if not numbers or not repeats:
        return None
    titled = [column for column in numbers if counts_samples(sheet.titles[column])]
    likely = titled or [column for column in numbers if not _describes_samples(sheet, head, column)]
    unique, clients = max(repeats) == 1, len({row.cells[columns.client] for row in head})
    # What is the same in all of a client's rows is about the client.
    values_by_client = {(row.cells[columns.client], row.cells[numbers[-1]]) for row in head}
    if any(identifies_rows(sheet, head, column) for column in others if column not in numbers):
        if not (unique and (titled or (likely and len(head) >= 2 * max(clients, 2)))):
            return None
    elif unique and len(likely) == 1 and (titled or (len(others) == 1 and clients < len(values_by_client))):
        return likely[0]
    crossed = [column for column in others if _crosses(head, columns.grouping(), column, repeats)]
    numbers = [column for column in numbers if set(crossed) - {column}] if max(repeats) > 1 and crossed else numbers
    no_labels = columns.label is not None and not any(row.cells[columns.label] for row in head)
    if numbers and (crossed or no_labels or 4 * len(repeats) >= 3 * sum(repeats)):
        though = ", though it is the same in all of a client's rows" * (len(values_by_client) == clients < len(head))
        raise TracekitError(
            f"its rows could be samples, or the column {sheet.titles[(likely or numbers)[-1]]!r} could count them"
            f"{though}. "
            "Name the counts with --count-column, or pass --count-column none if each row is one sample."
        )
    return None


def _is_remark(head: Sequence[Row], columns: _Columns, column: int) -> bool:
    """Whether the column is text that is mostly empty, or that follows from the client or from the label."""
    if not holds_text(head, column):
        return False
    if 2 * sum(bool(row.cells[column]) for row in head) <= len(head):
        return True
    return any(
        len({(row.cells[key], row.cells[column]) for row in head})
        == len({row.cells[key] for row in head})
        <= len(head) / 2
        for key in columns.grouping()
    )


def _describes_samples(sheet: Sheet, head: Sequence[Row], column: int) -> bool:
    """Whether the column holds years or measurements."""
    years = all(re.fullmatch("(?:19|20)[0-9]{2}", row.cells[column]) for row in head)
    return years or is_measure(sheet.titles[column])


def _crosses(head: Sequence[Row], keys: Sequence[int], column: int, repeats: Sequence[int]) -> bool:
    """Whether the column is one more heading of a table of counts, as `year` is beside a client and a label."""
    values = len({row.cells[column] for row in head})
    distinct = len({(row.cells[column], *(row.cells[key] for key in keys)) for row in head})
    return distinct == len(head) and max(repeats) <= values <= 1.5 * sum(repeats) / len(repeats)


def _refuse_counts_as_labels(sheet: Sheet, rows: Sequence[Row], samples: int, columns: _Columns) -> None:
    """With some titles, a column of numbers may as well hold one label's counts, or each client's number of labels."""
    label = columns.label
    if label is None or sheet.options.label_column or folded(sheet.titles[label]) not in _ALSO_COUNTS:
        return
    if samples == len({row.cells[columns.client] for row in rows}) and not holds_text(rows, label):
        raise TracekitError(
            f"each client has one row, so {sheet.titles[label]!r} could hold counts or labels. "
            "For labels, name it with --label-column. "
            "Otherwise call it `distinct_labels`, or give it the full name of the label that it counts."
        )


def _refuse_people(sheet: Sheet, rows: Sequence[Row], samples: int, client: int) -> None:
    """A bank's or a clinic's clients are people, with one row each."""
    names = {row.cells[client] for row in rows}
    if (
        len(names) > 0.9 * samples
        and (len(names) >= 10 or are_serial(names))
        and samples > 1
        and client not in sheet.kept()
    ):
        raise TracekitError(
            f"the column {sheet.titles[client]!r} hardly ever repeats, so it could name people or samples. "
            f"{FOR_CLIENTS.format('')} If each client does have one sample, pass --keep-column {sheet.typed(client)}."
        )


def _refuse_repeated_counts(
    sheet: Sheet, head: Sequence[Row], rows: Sequence[Row], repeats: Sequence[int], columns: _Columns
) -> None:
    """Counts by year or by sex are added up once the user has named them, unless there are totals among them."""
    keys = itemgetter(*columns.grouping())
    if columns.count is None or len({keys(row.cells) for row in rows}) == sum(repeats):
        return
    others = columns.others(sheet, head)
    problem = f"a client has several counts of one kind in {sheet.titles[columns.count]!r}."
    for column in others:
        if totals := [row for row in head if is_total(row.cells[column])]:
            where = shlex.quote(f"{sheet.titles[column]}={totals[0].cells[column]}")
            raise TracekitError(f"{problem} Some are totals, which --where {where} takes alone.")
    if not sheet.options.count_column:
        raise TracekitError(
            f"{problem} To add them up, pass --count-column {sheet.typed(columns.count)}. "
            f"Or choose rows, as with {where_advice(sheet, head, columns.grouping(), others)}."
        )


def _count(sheet: Sheet, rows: Sequence[Row], repeats: Sequence[int], columns: _Columns) -> dict[str, Holdings]:
    """The holdings for each value of the split column."""
    client, label, split, count = columns.client, columns.label, columns.split, columns.count
    sizes = [1] * len(rows)
    if count is not None:
        values, _ = numbers_in(sheet, rows, [count], counts=True)
        require(sheet, rows, [count], is_whole(values), "is not a count. If rows are samples, use --count-column none")
        sizes = values[:, 0].astype(int).tolist()
    names = {} if label is None else {text: label_in(text) for text in {row.cells[label] for row in rows}}
    parts: dict[str, Holdings] = defaultdict(lambda: defaultdict(Counter))
    for (_, cells), size, times in zip(rows, sizes, repeats, strict=True):
        counts = parts["" if split is None else cells[split]][cells[client]]
        name = "" if label is None else names[cells[label]]
        counts[name] += size * times
    return parts


def _drop_totals(sheet: Sheet, parts: Mapping[str, Holdings], totals: Sequence[Row], columns: _Columns) -> None:
    """Take out a label that is the sum of each client's others, and a client that is the sum of the others."""
    holdings = [counts for held in parts.values() for counts in held.values()]
    sizes = [counts.total() for counts in holdings]
    labels = list(dict.fromkeys(name for counts in holdings for name in counts))
    for name in labels:
        # `ALL` may also be a diagnosis, and any label may by chance be half of one client's samples.
        if not is_total(name) and name not in holdings[0]:
            continue
        held = [(counts, size) for counts, size in zip(holdings, sizes, strict=True) if name in counts]
        if not all(2 * counts[name] == size for counts, size in held):
            if is_total(name) and "total" in folded(name).split():
                raise TracekitError(
                    f"the label {name!r} is not the sum of each client's others. Correct or remove its rows."
                )
        elif is_total(name) or (
            len({size for counts, size in held if len(+counts) > 2}) > 1 and not named_alike(name, labels)
        ):
            log.info("Left out the label %r, which is the sum of the others.", name)
            for counts in holdings:
                del counts[name]
            totals = [row for row in totals if columns.label is None or row.cells[columns.label] != name]
    for part in parts.values():
        _drop_pooled_client(part)
    if columns.count is not None:
        samples = sum(counts.total() for part in parts.values() for counts in part.values())
        check_totals(sheet, totals, [columns.count], samples)


def _drop_pooled_client(held: Holdings) -> None:
    names, pooled = list(held), _pooled(held.values())
    for name in (names[-1], names[0]) if len(names) > 2 else ():
        if held[name] + held[name] != pooled or named_alike(name, names):
            continue
        holders = Counter(label for counts in held.values() for label in +counts)
        if len({pooled[label] for label, count in holders.items() if count > 2}) > 1:
            log.info("Left out the client %r, which is the sum of the others.", name)
            del held[name]
            return


def _pooled(holdings: Iterable[Counter[str]]) -> Counter[str]:
    pooled: Counter[str] = Counter()
    for counts in holdings:
        for name, count in counts.items():
            pooled[name] += count
    return pooled


def _keep_classes(sheet: Sheet, parts: Mapping[str, Holdings], columns: _Columns, twin: str | None) -> set[str]:
    """The splits that have classes. From those, the samples without a label are taken out."""
    if columns.label is None:
        return set()
    title, vouched = sheet.titles[columns.label], columns.label in sheet.kept()
    by_split = {value: _pooled(held.values()) for value, held in parts.items()}
    pooled = _pooled(by_split.values())
    missing = {""} & pooled.keys() if vouched else missing_labels(pooled)
    classes = {name: count for name, count in pooled.items() if name not in missing}
    is_id = is_identifier(title) and names_samples(title)
    kind = "ages" if is_age(title) else "identifiers" if is_id else instead_of_classes(classes)
    kind = f"the same as {twin!r}" if twin else kind
    if kind and not vouched:
        advice = "If they are classes, name the column with --keep-column. --label-column takes another."
        log.info("The column %r holds %s, so only the volumes are kept. %s", title, kind, advice)
        return set()
    if not sheet.options.case_sensitive:
        refuse_case_twins("labels", classes)
    if not vouched and (unsure := [repr(name) for name in classes if name.lower() in UNSURE]):
        advice = (
            f"If that means no label, choose the real ones with --where {sheet.typed(columns.label)}=VALUE for each."
        )
        log.info("Took %s in %r for a class. %s", listed(unsure, 3), title, advice)
    labelled = {value for value, counts in by_split.items() if counts.keys() - missing}
    if dropped := sum(by_split[value][name] for value in labelled for name in missing):
        spellings = listed(sorted(map(repr, missing)), 6)
        advice = "If those are labels, name the column with --keep-column."
        log.info("Left out %s with no label (%s in %r). %s", counted(dropped, "sample"), spellings, title, advice)
        for counts in (counts for value in labelled for counts in parts[value].values()):
            for name in missing:
                del counts[name]
    return labelled


def _clients(held: Holdings, *, labelled: bool) -> list[Document]:
    if not labelled:
        return [{"id": name, "volume": counts.total()} for name, counts in held.items()]
    return [
        client_with(name, {label: counts[label] for label in sorted(counts, key=natural) if counts[label]})
        for name, counts in held.items()
    ]


def _add_settings(sheet: Sheet, rows: Sequence[Row], columns: _Columns, clients: Sequence[Document]) -> None:
    """Those of the training rows."""
    by_id = {client["id"]: client for client in clients}
    if columns.split is not None:
        rows = [row for row in rows if split_of(row.cells[columns.split]) == "train"] or rows
    for role, column in columns.settings.items():
        values, _ = numbers_in(sheet, rows, [column], counts=True)
        for row, value in zip(rows, profile_values(sheet, rows, role, column, values[:, 0]), strict=True):
            if value is not None and by_id.get(row.cells[columns.client], {}).setdefault(role, value) != value:
                raise TracekitError(f"{sheet.place(row, column)} differs from that of the client's earlier rows.")
