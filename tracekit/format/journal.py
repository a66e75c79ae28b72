"""The journal: finished rounds that the trace beside it does not hold yet, one checksummed line each.

The trace names its journal by a random token, so no other trace can ever take that journal in. This module finds a
journal, writes and reads its lines, and applies their entries to a trace.
"""

import glob
import logging
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tracekit.format import limits
from tracekit.format.columns import Lists, Table, Text, expect, offsets_of, take
from tracekit.format.documents import dumps, loads
from tracekit.format.encoding import Shape, encode, join, shape_of
from tracekit.format.findings import BrokenRules, broken
from tracekit.format.trace import Trace, is_later
from tracekit.schema import Client, Round, Run

_ITEMS = {
    "run": shape_of(Run),
    "clients": shape_of(Client),
    "continued": shape_of(Client),
    "dropped": Shape("text"),
    "rounds": shape_of(Round),
}
ENTRY = Shape("table", {name: Shape("list", {"items": items}, default=[]) for name, items in _ITEMS.items()})
_BLOCK_BYTES = 1 << 20


def journal_path(trace: Path, token: str) -> Path:
    return trace.with_name(f"{trace.name}.{token}.journal")


def pointer(attributes: Mapping[str, str]) -> tuple[str, int] | None:
    """The token of a trace's journal and the number of its bytes that the trace holds, if it has one."""
    if "journal" not in attributes:
        return None
    token, offset = attributes["journal"], attributes.get("journal_offset", "")
    if not re.fullmatch("[0-9a-f]{8,32}", token) or not re.fullmatch("[0-9]{1,15}", offset):
        raise broken("intact", "the file", "has attributes `journal` and `journal_offset` that name no journal")
    return token, int(offset)


def open_journal(trace: Path, token: str) -> BinaryIO | None:
    """The journal, which is still found after the trace was renamed within its folder."""
    trace = trace.resolve()
    for name in (glob.escape(trace.name), "*"):
        for path in trace.parent.glob(f"{name}.{token}.journal"):
            try:
                return path.open("rb") if path.is_file() else None
            except FileNotFoundError:
                return None
    return None


def line_of(entry: Mapping[str, Any]) -> bytes:
    """An entry as the journal holds it: a CRC-32, a space and JSON."""
    content = dumps(entry)
    limits.require("the round", len(content), limits.LINE_BYTES - 10, "bytes in the journal")
    return b"%08x %s\n" % (zlib.crc32(content), content)


def entry_table(entries: list[Any], later: bool = False) -> Table:
    """The table of journal entries, each of which has lists of runs, clients, changes, dropped ids and rounds."""
    return expect(encode(ENTRY, entries, lambda _: "", later), Table)


def read_entries(journal: BinaryIO, offset: int, version: str) -> Iterator[Table]:
    """The entries from byte `offset` on, in tables small enough that few of them are Python objects at once."""
    later = is_later(version)
    entries, start = [], offset
    journal.seek(offset)
    try:
        while (line := journal.readline(limits.LINE_BYTES)).endswith(b"\n"):
            if line[:9] != b"%08x " % zlib.crc32(line[9:-1]):
                if journal.read(1):
                    raise broken("journal", f"the line at byte {offset}", "is damaged")
                # A power cut can leave the end of a line on the disk without its middle.
                logging.getLogger("tracekit").warning("The last line of %s is damaged, and is left out.", journal.name)
                break
            entries.append(loads(line[9:]))
            offset += len(line)
            if offset - start > _BLOCK_BYTES:
                yield entry_table(entries, later)
                entries, start = [], offset
        limits.require(f"the line at byte {offset}", len(line), limits.LINE_BYTES - 1, "bytes or more")
        if entries:
            yield entry_table(entries, later)
    except BrokenRules as error:
        name = Path(journal.name).name
        findings = [replace(each, place=f"{each.place or 'an entry'} of {name}") for each in error.findings]
        raise BrokenRules(findings) from None


def apply_entries(trace: Trace, blocks: Sequence[Table]) -> Trace:
    """`trace` after the entries in `blocks`."""
    if not blocks:
        return trace
    entries = expect(join(ENTRY, blocks), Table)
    runs, rounds = _joined(trace.run_table, entries, "run"), _joined(trace.round_table, entries, "rounds")
    numbers = rounds.numbers("round").values
    if (numbers[1:] <= numbers[:-1]).any():  # A round was stored again, and its last record counts.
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
    changes = Lists(offsets, take(changes.items, np.flatnonzero(kept)))
    return Table(len(clients), {**clients.columns, "changes": changes})


def _without_dropped(clients: Table, entries: Table, rounds: Table) -> Table:
    """`clients` without those that were dropped, unless they were given again or a round still names them."""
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
