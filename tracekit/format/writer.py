"""Writing a trace while its run goes on, so that no finished round is lost whenever the process dies."""

import logging
import os
import secrets
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from tracekit.errors import TracekitError
from tracekit.files import PathLike, write_atomically, write_numbered
from tracekit.format import hdf5, journal, limits
from tracekit.format.columns import take
from tracekit.format.findings import broken, concerning, quote
from tracekit.format.layout import pack
from tracekit.format.rules import checked
from tracekit.format.storage import journal_of
from tracekit.format.trace import Trace
from tracekit.schema import Change, Client, Record, Round, Run

# The file is rebuilt each time that the journal has doubled, and whenever that takes under this share of the time.
_CHEAP = 0.001


class Writer:
    """Appends each round to a journal, and now and then replaces the trace with one that holds them all.

    It never overwrites: `path` tells where the trace went, which is a numbered sibling if the name was taken.
    A call that raises has stored nothing, and can be made again: `OSError` is a full or unwritable disk, and
    `InvalidTraceError` a value that would have made the whole trace invalid.
    """

    path: Path
    _token: str
    _size: int  # The journal's bytes,
    _held: int  # and how many of them `_trace` holds.
    _next_snapshot: float

    def __init__(self, path: PathLike, run: Run) -> None:
        self._wanted = Path(path).expanduser().absolute()
        self._listed: set[str] = set()
        self._last_change: dict[str, int] = {}
        self._run = run
        self._rounds = self._turns = 0
        self._begin(checked(Trace([], run=run)))

    def append(
        self,
        round: Round,
        clients: Sequence[Client] = (),
        run: Run | None = None,
        *,
        changes: Mapping[str, Change] | None = None,
        dropped: Sequence[str] = (),
    ) -> None:
        """Store one finished round, in place of an earlier one with its number.

        `clients` are new, or replace those with their ids. `changes` adds one change to each of some clients, in place
        of its last if that is for the same round. `dropped` clients leave the trace, unless a round names them.
        A client that only the round or a change names is added, with every value unknown.
        """
        if self._journal.closed:
            raise TracekitError(f"{self.path} has been closed, so round {round.round} cannot be added to it.")
        changes, run = changes or {}, run or self._run
        with concerning(f"Round {round.round} cannot be stored in {self.path}"):
            entry = self._entry([round], clients, run, changes, dropped)
            line = journal.line_of(entry)
            limits.require("the trace", self._rounds + 1, limits.ROUNDS, "rounds")
            limits.require("the trace", self._turns + len(round.clients), limits.CLIENT_ROUNDS, "client-rounds")
            limits.require("the trace", len(self._listed) + len(entry["clients"]), limits.CLIENTS, "clients")
        if not (self._is_ours() and self._journal_path.exists()):
            self._move()
        self._journal.truncate(self._size)  # Drops what a failed attempt left.
        with self._journal_path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._run = run
        self._size += len(line)
        self._rounds += 1
        self._turns += len(round.clients)
        self._listed.update(client["id"] for client in entry["clients"] + entry["continued"])
        self._listed.difference_update(dropped)
        self._last_change |= _last_changes(clients) | {id: change.round for id, change in changes.items()}
        if self._size >= 2 * self._held or time.monotonic() > self._next_snapshot:
            self._snapshot()

    def close(self, run: Run, clients: Sequence[Client] = (), dropped: Sequence[str] = ()) -> None:
        """Write the final trace, which lists `clients` first, and drop the journal."""
        if self._journal.closed:
            return
        with concerning(f"{self.path} cannot be finished"):
            trace = self._current(self._entry([], clients, run, {}, dropped))
        content = hdf5.image(pack(_listed_first(trace, [client.id for client in clients])), trace.format_version)
        if self._is_ours():
            write_atomically(self.path, content)
        else:
            self.path = write_numbered(self._wanted, content)
        _sync_folder(self.path)
        self._journal.close()
        self._journal_path.unlink(missing_ok=True)

    def _entry(
        self,
        rounds: Sequence[Round],
        clients: Sequence[Client],
        run: Run,
        changes: Mapping[str, Change],
        dropped: Sequence[str],
    ) -> dict[str, Any]:
        """The journal's entry, once it is certain that the trace stays valid with it."""
        whole = {client.id: _plain(client) for client in clients}
        last_change = _last_changes(clients)
        for id, change in changes.items():
            last = last_change.get(id, self._last_change.get(id, 0))
            if change.round < last:
                raise broken("rising-changes", f"the change of client {quote(id)}", f"comes after round {last}")
        named = {row.id: {"id": row.id} for each in rounds for row in each.clients}
        continued = {id: {"id": id, "changes": [_plain(change)]} for id, change in changes.items()}
        entry: dict[str, Any] = {
            "run": [] if run == self._run else [_plain(run)],
            "clients": list(whole.values()),
            "continued": [*continued.values()],
            "dropped": list(dropped),
            "rounds": [_plain(each) for each in rounds],
        }
        piece = journal.entry_table([entry | {"clients": list((named | whole).values())}])
        run_table = piece.table("run") if entry["run"] else self._trace.run_table
        checked(Trace(piece.table("clients"), piece.table("rounds"), run_table))
        if continued:
            checked(Trace(piece.table("continued"), run=run_table))
        entry["continued"] += [bare for id, bare in named.items() if id not in self._listed and id not in whole]
        return entry

    def _current(self, *entries: dict[str, Any]) -> Trace:
        with open(self._journal.fileno(), "rb", closefd=False) as lines:
            self._journal.truncate(self._size)
            blocks = list(journal.read_entries(lines, self._held, self._trace.format_version))
        return journal.apply_entries(self._trace, [*blocks, journal.entry_table(list(entries))])

    def _snapshot(self) -> None:
        started = time.monotonic()
        self._trace, self._held = self._current(), self._size
        with suppress(OSError):  # The round is safe in the journal.
            write_atomically(self.path, _unfinished(self._trace, self._token, self._held))
            self._stamp = _stamp(self.path)
        self._next_snapshot = started + (time.monotonic() - started) / _CHEAP

    def _begin(self, trace: Trace) -> None:
        """Store `trace` under a free name, with an empty journal."""
        token = secrets.token_hex(6)
        content, path = _unfinished(trace, token, 0), self._wanted
        # The journal is there before the trace that names it, and readers find it under any trace's name.
        with suppress(FileExistsError):  # A file in the folder's place gets a plainer error below.
            path.parent.mkdir(parents=True, exist_ok=True)
        lines = journal.journal_path(path, token)
        lines.touch(exist_ok=False)
        try:
            self.path = write_numbered(self._wanted, content)
        except OSError:
            lines.unlink()
            raise
        self._journal_path = lines.replace(journal.journal_path(self.path, token))
        self._journal = self._journal_path.open("r+b", buffering=0)
        self._trace, self._token, self._stamp = trace, token, _stamp(self.path)
        self._size = self._held = 0
        self._next_snapshot = 0.0
        _sync_folder(self.path)

    def _is_ours(self) -> bool:
        """Whether the file at `path` is still the one that this writer put there."""
        stamp = _stamp(self.path)
        if stamp != self._stamp and journal_of(self.path) == self._journal_path:
            self._stamp = stamp
        return stamp == self._stamp

    def _move(self) -> None:
        """Go on in a new file, because someone has removed or replaced ours."""
        old, old_journal, old_path = self.path, self._journal, self._journal_path
        self._begin(self._current())
        old_journal.close()
        old_path.unlink(missing_ok=True)
        logging.getLogger("tracekit").warning("%s was changed during the run. The trace is now %s.", old, self.path)


def _listed_first(trace: Trace, ids: Sequence[str]) -> Trace:
    """`trace` with the clients `ids` at the head of its list, in that order."""
    ranks = trace.client_table.text("id").positions_in(ids)
    clients = take(trace.client_table, np.argsort(np.where(ranks < 0, len(ids), ranks), kind="stable"))
    return Trace(clients, trace.round_table, trace.run_table, trace.format_version, trace.later)


def _plain(record: Record) -> dict[str, Any]:
    return record.model_dump(exclude_defaults=True)


def _last_changes(clients: Sequence[Client]) -> dict[str, int]:
    return {client.id: client.changes[-1].round if client.changes else 0 for client in clients}


def _unfinished(trace: Trace, token: str, held: int) -> memoryview:
    return hdf5.image(pack(trace), trace.format_version, {"journal": token, "journal_offset": str(held)})


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _sync_folder(path: Path) -> None:
    """Make the folder's new names outlast a power cut, on systems that can."""
    with suppress(OSError):
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
