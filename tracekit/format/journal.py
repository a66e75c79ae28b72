"""The journal: finished rounds that the trace beside it does not hold yet, one checksummed line each.

The trace names its journal by a random token, so no other trace can ever take that journal in.
"""

import glob
import logging
import re
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

from tracekit.format import limits
from tracekit.format.columns import Table, expect
from tracekit.format.documents import dumps, loads
from tracekit.format.encoding import Shape, encode, shape_of
from tracekit.format.findings import BrokenRules, broken
from tracekit.format.versions import is_later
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
    content = dumps(entry)
    limits.require("the round", len(content), limits.LINE_BYTES - 10, "bytes in the journal")
    return b"%08x %s\n" % (zlib.crc32(content), content)


def entry_table(entries: list[Any], later: bool = False) -> Table:
    """The table of journal entries, each of which has lists of runs, clients, changes, dropped ids and rounds."""
    return expect(encode(ENTRY, entries, lambda _: "", later), Table)


def read_entries(journal: BinaryIO, offset: int, version: str) -> Iterator[Table]:
    """The entries from byte `offset` on, in tables small enough that few of them are Python objects at once."""
    later, entries, start = is_later(version), [], offset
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
