"""What a journal's entries do to a trace."""

from collections.abc import Sequence

import numpy as np

from tracekit.format.columns import Lists, Table, Text, expect
from tracekit.format.encoding import offsets_of
from tracekit.format.journal import ENTRY
from tracekit.format.splicing import join, take
from tracekit.format.trace import Trace


def take_in(trace: Trace, blocks: Sequence[Table]) -> Trace:
    """`trace` after the entries in `blocks`."""
    if not blocks:
        return trace
    entries = expect(join(ENTRY, blocks), Table)
    runs, rounds = _joined(trace.run_table, entries, "run"), _joined(trace.round_table, entries, "rounds")
    numbers = rounds.numbers("round").values
    if (numbers[1:] <= numbers[:-1]).any():
        rounds = take(rounds, len(numbers) - 1 - np.unique(numbers[::-1], return_index=True)[1])
    clients = _without_dropped(_clients(trace.client_table, entries), entries, rounds)
    return Trace(clients, rounds, take(runs, np.array([len(runs) - 1])), trace.format_version, trace.later)


def _joined(earlier: Table, entries: Table, *names: str) -> Table:
    return expect(join(ENTRY.members[names[0]].members["items"], [earlier, *map(entries.table, names)]), Table)


def _clients(earlier: Table, entries: Table) -> Table:
    """Each client's last whole record, with the changes that were added since, in order of first appearance."""
    whole, continued = entries.lists("clients"), entries.lists("continued")
    if not len(whole.items) and not len(continued.items):
        return earlier
    records = _joined(earlier, entries, "clients", "continued")
    by_line = np.argsort(np.concatenate([np.full(len(earlier), -1), whole.owners, continued.owners]), kind="stable")
    _, first, client = np.unique(records.text("id").codes[by_line], return_index=True, return_inverse=True)
    by_client = np.argsort(first[client], kind="stable")
    order, client = by_line[by_client], client[by_client]

    # A stretch is a whole record, or a client's first one, with those that continue it. Only the last one counts.
    new_client = np.diff(client, prepend=-1) != 0
    begins = new_client | (order < len(records) - len(continued.items))
    stretch = begins.cumsum()
    current = np.isin(stretch, stretch[np.roll(new_client, -1)])
    order, begins = order[current], begins[current]

    changes = take(records.lists("changes"), order)
    owners, rounds = (begins.cumsum() - 1)[changes.owners], expect(changes.items, Table).numbers("round").values
    kept = np.ones(len(owners), bool)
    kept[:-1] = (owners[1:] != owners[:-1]) | (rounds[1:] != rounds[:-1])
    clients = take(records, order[begins])
    offsets = offsets_of(np.bincount(owners[kept], minlength=len(clients)))
    return Table(
        len(clients), {**clients.columns, "changes": Lists(offsets, take(changes.items, np.flatnonzero(kept)))}
    )


def _without_dropped(clients: Table, entries: Table, rounds: Table) -> Table:
    """A client stays if it was given again after it was dropped, or if a round still names it."""
    dropped = entries.lists("dropped")
    if not len(dropped.items):
        return clients
    ids = clients.text("id").read()

    def last_line(name: str) -> np.ndarray:
        column, lines = entries.lists(name), np.full(len(ids) + 1, -1)
        names = column.items.text("id") if isinstance(column.items, Table) else expect(column.items, Text)
        np.maximum.at(lines, names.positions_in(ids), column.owners)  # An unlisted id lands in the spare last place.
        return lines

    stays = last_line("dropped") <= np.maximum(last_line("clients"), last_line("continued"))
    stays[rounds.table("clients").text("id").positions_in(ids)] = True
    return take(clients, np.flatnonzero(stays[:-1]))


def listed_first(trace: Trace, ids: Sequence[str]) -> Trace:
    """`trace` with the clients `ids` at the head of its list, in that order."""
    ranks = trace.client_table.text("id").positions_in(ids)
    clients = take(trace.client_table, np.argsort(np.where(ranks < 0, len(ids), ranks), kind="stable"))
    return Trace(clients, trace.round_table, trace.run_table, trace.format_version, trace.later)
