"""Tables with one row a sample, or one row for a client's samples of one label."""

import logging
from collections import Counter
from collections.abc import Collection
from operator import itemgetter

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.cells import Row
from tracekit_formats.columns import holds_text, is_whole, numbers_in, profile_values, require
from tracekit_formats.matrices import client_with
from tracekit_formats.names import folded, is_total, label_name, natural, refuse_case_twins
from tracekit_formats.options import Document
from tracekit_formats.sheets import Sheet
from tracekit_formats.summaries import check_totals

log = logging.getLogger("tracekit")
_COUNTS = ("count", "counts", "n", "samples", "num samples", "num examples")


def read_samples(sheet: Sheet, label: int) -> Document:
    options = sheet.options
    client = sheet.with_role("client", options.client_column, "--client-column")
    # Beside counts, `id` is the client's. In a list of samples it would be the sample's.
    count = next((place for place, title in enumerate(sheet.titles) if folded(title) in _COUNTS), None)
    count = count if options.count_column is None else sheet.named(options.count_column, "--count-column")
    client = sheet.client_column() if client is None and count is not None else client
    if client is None or client == label:
        raise TracekitError(
            f"name the clients' column with --client-column. Its columns are {listed(sheet.titles, 20)}."
        )
    settings = {role: column for role in ("batch_size", "epochs") if (column := sheet.with_role(role)) is not None}
    columns = [client, label, *settings.values(), *([] if count is None else [count])]

    # Equal rows are only counted, so memory grows with the clients and labels, and not with the samples.
    repeats: Counter[tuple[str, ...]] = Counter()
    first: dict[tuple[str, ...], Row] = {}
    pick, totals = itemgetter(*columns), []
    for row in sheet.rows:
        if not (row.cells[client] and row.cells[label]):
            if is_total(next(filter(None, row.cells), "")):
                continue
            empty = label if row.cells[client] else client
            raise TracekitError(f"{sheet.place(row, empty)} is empty. Fill it in, or leave such rows out with --where.")
        if count is not None and is_total(row.cells[client]):
            totals.append(row)
            continue
        repeats[key := pick(row.cells)] += 1
        first.setdefault(key, row)
    if not first:
        raise TracekitError("it has a header and no rows.")

    rows = list(first.values())
    # With these titles, a column of numbers may as well hold one label's counts, or each client's number of labels.
    doubtful = options.label_column is None and folded(sheet.titles[label]) in ("y", "target", "labels", "classes")
    if doubtful and repeats.total() == len({row.cells[client] for row in rows}) and not holds_text(rows, label):
        raise TracekitError(
            f"each client has one row, so {sheet.titles[label]!r} could hold counts or labels. "
            "For labels, name it with --label-column. "
            "Otherwise call it `distinct_labels`, or give it the full name of the label that it counts."
        )
    values, _ = numbers_in(sheet, rows, columns[2:], counts=True)
    sizes = [1] * len(rows)
    if count is not None:
        require(sheet, rows, [count], is_whole(values[:, -1]), "is not a count")
        sizes = values[:, -1].astype(int).tolist()
    held: dict[str, Counter[str]] = {}
    for row, size, times in zip(rows, sizes, repeats.values(), strict=True):
        counts, name = held.setdefault(row.cells[client], Counter()), label_name(row.cells[label])
        if count is not None and (times > 1 or name in counts):
            raise TracekitError(
                f"client {row.cells[client]!r} has more than one count of {name!r}, such as on line {row.line}. "
                "If it holds several splits or times, choose one with --where."
            )
        counts[name] += size * times
    if count is not None:
        _drop_totals(held.values())
        totals = [row for row in totals if not is_total(row.cells[label])]
        check_totals(sheet, totals, [count], sum(counts.total() for counts in held.values()))
    if not options.case_sensitive:
        refuse_case_twins("clients", held)
        refuse_case_twins("labels", {name for counts in held.values() for name in counts})
    clients = {name: client_with(name, _in_order(+held[name])) for name in sorted(held, key=natural)}
    for place, (role, column) in enumerate(settings.items()):
        for row, value in zip(rows, profile_values(sheet, rows, role, column, values[:, place]), strict=True):
            if value is not None and clients[row.cells[client]].setdefault(role, value) != value:
                raise TracekitError(f"{sheet.place(row, column)} differs from that of the client's earlier rows.")
    each = "one sample" if count is None else f"as many samples as its {sheet.titles[count]!r} says"
    log.info(
        "Each row is %s, of the client in %r with the label in %r.", each, sheet.titles[client], sheet.titles[label]
    )
    return {"clients": list(clients.values())}


def _drop_totals(holdings: Collection[Counter[str]]) -> None:
    """Take out a label such as `Total` that is the sum of each client's others. `ALL` may also be a diagnosis."""
    for name in filter(is_total, {name for counts in holdings for name in counts}):
        if all(2 * counts[name] == counts.total() for counts in holdings if name in counts):
            log.info("Left out the label %r, which is the sum of the others.", name)
            for counts in holdings:
                del counts[name]
        elif "total" in folded(name).split():
            raise TracekitError(
                f"the label {name!r} is not the sum of each client's others. Correct or remove its rows."
            )


def _in_order(counts: Counter[str]) -> dict[str, int]:
    return {name: counts[name] for name in sorted(counts, key=natural)}
