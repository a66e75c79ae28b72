"""The finished rounds: kept compactly in memory, and written to disk whenever the disk allows it."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracekit.format import Writer
from tracekit.format.columns import Table, expect
from tracekit.format.encoding import encode, shape_of
from tracekit.format.trace import Trace
from tracekit.schema import Client, Metric, Round, Run
from tracekit_flower.recorder.server.exchanges import Exchange
from tracekit_flower.recorder.server.notes import Notes
from tracekit_flower.recorder.server.roster import Roster
from tracekit_flower.recorder.server.rounds import distinct

OpenWriter = Callable[[Path, Run], Writer]


class Ledger:
    """Everything that the trace holds. A write that fails is made up for by a later one."""

    def __init__(self, path: Path | None, run: Run, roster: Roster, notes: Notes, open_writer: OpenWriter) -> None:
        self.path, self.run, self.roster, self.notes = path, run, roster, notes
        self.failure: OSError | None = None
        self._open_writer = open_writer
        self._writer: Writer | None = None
        self._written_run = run
        # Pickled, a round is a tenth of the size and nothing that the garbage collector has to walk.
        self._rounds: dict[int, bytes] = {}
        self._backlog: dict[int, Round | None] = {}
        self._dropped: set[str] = set()
        self._retry_at = 0

    def get(self, number: int) -> dict[str, Any]:
        """A stored round as plain values."""
        return pickle.loads(self._rounds[number])

    def put(self, stored: Round) -> None:
        self._rounds[stored.round] = pickle.dumps(stored.model_dump(exclude_none=True))
        self._backlog[stored.round] = None if self.failure or self.path is None else stored

    def revise(self, exchange: Exchange) -> None:
        """Put what has since been learnt of an exchange into its stored round."""
        self.rename()
        fields, key = self.get(exchange.round), (exchange.member.current.name, exchange.entry["phase"])
        for entry in fields["clients"]:
            if (entry["id"], entry["phase"]) == key and entry["status"] != "ok":
                entry.update(exchange.entry)
        self.put(Round.model_validate(fields))

    def fill_in(self, number: int, group: str, metrics: dict[str, Metric]) -> None:
        """Add to an earlier round the metrics that it lacks."""
        fields = self.get(number) if number in self._rounds else Round(round=number).model_dump()
        if not metrics.keys() <= fields["metrics"][group].keys():
            fields["metrics"][group] = metrics | fields["metrics"][group]
            self.put(Round.model_validate(fields))

    def drop_norms(self) -> None:
        """Take the update norms out of the stored rounds."""
        for number in list(self._rounds):
            fields = self.get(number)
            dropped = [each.pop("update_norm", None) for each in (fields, *fields["clients"])]
            if any(norm is not None for norm in dropped):
                self.put(Round.model_validate(fields))

    def saved_rounds(self) -> int:
        """How many rounds, round 0 aside, are on disk as they are here."""
        return sum(number > 0 and number not in self._backlog for number in self._rounds) if self._writer else 0

    def rename(self) -> None:
        """Give stored entries the ids that their clients have turned out to have."""
        renamed, first_rounds = {}, []
        for member in self.roster.touched:
            name = member.current.name if self.roster.lists(member.current) else None
            if member.stored_as not in (None, name):
                self._dropped.add(member.stored_as)
                if member.first_round is not None:
                    renamed[member.stored_as] = name
                    first_rounds.append(member.first_round)
            if member.stored_as != name:
                member.timeline.unsaved = 0
            member.stored_as = name if member.successor is None else None
        if not renamed:
            return
        first = min(first_rounds)
        for number in [number for number in self._rounds if number >= first]:
            fields = self.get(number)
            if any(entry["id"] in renamed for entry in fields["clients"]):
                entries = distinct(
                    {**entry, "id": renamed.get(entry["id"], entry["id"])} for entry in fields["clients"]
                )
                self.put(Round.model_validate({**fields, "clients": entries}))

    def open(self) -> None:
        """Claim the path."""
        with self._writing(warn=False):
            self._claimed()

    def write(self) -> None:
        """Journal what is new. While the disk refuses, try less and less often, so that trying stays cheap."""
        if self.path is None:
            self._backlog.clear()
            self.roster.touched.clear()
        elif self._backlog and len(self._backlog) >= self._retry_at:
            with self._writing():
                self._append_backlog()

    def close(self) -> None:
        if self.path is not None:
            with self._writing(warn=False):
                self._append_backlog()
                self._claimed().close(self.run, self._clients(), dropped=self._gone())

    def trace(self) -> Trace:
        rounds = encode(shape_of(Round), [self.get(number) for number in sorted(self._rounds)])
        return Trace(self._clients(), expect(rounds, Table), self.run)

    def _clients(self) -> list[Client]:
        return [member.timeline.client(member.name) for member in self.roster.members()]

    def _gone(self) -> list[str]:
        return sorted(self._dropped.difference(self.roster.by_name))

    def _claimed(self) -> Writer:
        if self._writer is None:
            assert self.path is not None
            self._writer = self._open_writer(self.path, self.run)
        return self._writer

    def _append_backlog(self) -> None:
        writer, clients, changes = self._claimed(), [], {}
        for member in sorted(filter(self.roster.lists, self.roster.touched), key=lambda member: member.rank):
            timeline = member.timeline
            if timeline.unsaved and timeline.unsaved == len(timeline.stages) - 1:
                changes[member.name] = timeline.change(timeline.unsaved)
            elif timeline.unsaved is not None:
                clients.append(timeline.client(member.name))
        # New ids go in with the first round and old ones out with the last, so that every step leaves a valid trace.
        for number in sorted(self._backlog):
            stored = self._backlog[number] or Round.model_validate(self.get(number))
            dropped = self._gone() if len(self._backlog) == 1 else []
            run = None if self.run is self._written_run else self.run
            writer.append(stored, clients, run, changes=changes, dropped=dropped)
            del self._backlog[number]
            for member in self.roster.touched:
                member.timeline.unsaved = None
            self.roster.touched.clear()
            self._written_run, clients, changes = self.run, [], {}
            self._dropped.difference_update(dropped)

    @contextmanager
    def _writing(self, warn: bool = True) -> Iterator[None]:
        try:
            yield
            self.failure, self._retry_at = None, 0
        except OSError as error:
            self.failure, self._retry_at = error.with_traceback(None), len(self._backlog) * 9 // 8
            self._backlog = dict.fromkeys(self._backlog)
            if warn:
                self.warn_of_failure()
        finally:
            if self._writer is not None:  # It moves to a new name if someone replaces its file.
                self.path = self._writer.path

    def warn_of_failure(self) -> None:
        if self.failure is not None:
            self.notes.warn(
                "disk",
                f"Cannot write the trace to {self.path}: {self.failure.strerror or self.failure}. Training goes on, "
                "but the rounds from here on are lost unless that is put right before the run ends.",
            )
