"""Where the server half's records go: they are checked against the schema, kept as a trace, and written to disk."""

import logging
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracekit.files import PathLike
from tracekit.format import Writer
from tracekit.format.columns import Table, expect
from tracekit.format.encoding import encode, shape_of
from tracekit.format.trace import Trace
from tracekit.schema import Client, Round, Run
from tracekit_flower.recorder.profiles import Timeline, facts_in, with_weight
from tracekit_flower.recorder.server.rounds import Fields, distinct

log = logging.getLogger("tracekit")


class Sink:
    """Called with each record of a run, as `server.recorder` lists them. A failed write is made up for by a later one.

    If `path` is taken, the trace gets a numbered one. None keeps it in memory only.
    """

    def __init__(self, path: PathLike | None = None) -> None:
        self.path = None if path is None else Path(path).expanduser().absolute()
        self.run = Run()
        self.failure: OSError | None = None
        """Why the latest write failed, if it did."""
        self._label_names: Mapping[str, str] = {}
        self._timelines: dict[str, Timeline] = {}
        # Pickled, a round is a tenth of the size and nothing that the garbage collector has to walk.
        self._rounds: dict[int, bytes] = {}
        self._writer: Writer | None = None
        self._unwritten_rounds: dict[int, Round | None] = {}
        self._unwritten_ids: dict[str, None] = {}
        self._former_ids: set[str] = set()
        self._retry_at = 0
        self._has_warned = False

    def __call__(self, record: Fields) -> None:
        fields = dict(record)
        getattr(self, f"_on_{fields.pop('kind')}")(**fields)

    @property
    def trace(self) -> Trace:
        """The rounds so far."""
        rounds = encode(shape_of(Round), [self._get(number) for number in sorted(self._rounds)])
        return Trace(self._clients(), expect(rounds, Table), self.run)

    @property
    def saved_rounds(self) -> int:
        """How many rounds are on disk, not counting round 0. After a `failure` that is fewer than `trace` has."""
        return len(self._rounds.keys() - self._unwritten_rounds.keys() - {0}) if self._writer else 0

    @property
    def reason(self) -> str | None:
        """The `failure` in words."""
        return None if self.failure is None else self.failure.strerror or str(self.failure)

    def warn_of_failure(self) -> None:
        if self.failure and not self._has_warned:
            self._has_warned = True
            log.warning(
                "Cannot write the trace to %s: %s. Training goes on, "
                "but the rounds from here on are lost unless that is put right before the run ends.",
                str(self.path),
                self.reason,
            )

    # The records

    def _on_start(self, run: Fields, label_names: Mapping[str, str]) -> None:
        self._on_run(run)
        self._label_names = label_names
        if self.path is not None:
            with self._writing():
                self._open_writer()

    def _on_run(self, run: Fields) -> None:
        self.run = Run(**run)

    def _on_clients(self, renamed: Mapping[str, str | None], since: int | None, reports: Mapping[str, Any]) -> None:
        # All are taken out first, since one's new id may be another's old one.
        moved = [(new, self._timelines.pop(old)) for old, new in renamed.items()]
        self._former_ids.update(renamed)
        for id, timeline in moved:
            if id in self._timelines:  # A node has turned out to be a client that came back.
                for number, facts in timeline.stages:
                    self._timelines[id].observe(number, facts)
            elif id is not None:
                timeline.unsaved = 0
                self._timelines[id] = timeline
        for id, reported in reports.items():
            self._unwritten_ids[id] = None
            timeline = self._timelines.setdefault(id, Timeline())
            for report in reported:
                facts = facts_in(report["profile"], self._label_names)
                timeline.observe(report["round"], with_weight(facts, report["phase"], report["weight"]))
        if since is not None:
            self._rename_entries(renamed, since)

    def _rename_entries(self, renamed: Mapping[str, str | None], since: int) -> None:
        for number in [number for number in self._rounds if number >= since]:
            fields = self._get(number)
            if any(entry["id"] in renamed for entry in fields["clients"]):
                entries = ({**entry, "id": renamed.get(entry["id"], entry["id"])} for entry in fields["clients"])
                self._put({**fields, "clients": distinct(entries)})

    def _on_round(self, round: Fields) -> None:
        self._put(round)
        # While the disk refuses, try less and less often, so that trying stays cheap.
        if self.path is not None and len(self._unwritten_rounds) >= self._retry_at:
            with self._writing():
                self._append()
            self.warn_of_failure()

    def _on_late(self, round: int, entry: Fields) -> None:
        fields = self._get(round)
        for stored in fields["clients"]:
            if (stored["id"], stored["phase"]) == (entry["id"], entry["phase"]) and stored["status"] != "ok":
                stored.update(entry)
        self._put(fields)

    def _on_metrics(self, round: int, group: str, metrics: Fields) -> None:
        fields = self._get(round) if round in self._rounds else Round(round=round).model_dump()
        if not metrics.keys() <= fields["metrics"][group].keys():
            fields["metrics"][group] = metrics | fields["metrics"][group]
            self._put(fields)

    def _on_withhold(self, what: str) -> None:
        if what == "labels":
            for id, timeline in self._timelines.items():
                timeline.withhold_labels()
                self._unwritten_ids[id] = None
            return
        for number in list(self._rounds):
            fields = self._get(number)
            norms = [each.pop("update_norm", None) for each in (fields, *fields["clients"])]
            if any(norm is not None for norm in norms):
                self._put(fields)

    def _on_end(self, ids: list[str]) -> None:
        self._timelines = {id: self._timelines.get(id) or Timeline() for id in ids}
        if self.path is not None:
            with self._writing():
                self._append()
                self._open_writer().close(self.run, self._clients(), dropped=self._gone())

    # The trace in memory

    def _get(self, number: int) -> Fields:
        return pickle.loads(self._rounds[number])

    def _put(self, fields: Fields) -> None:
        checked = Round.model_validate(fields)
        self._rounds[checked.round] = pickle.dumps(checked.model_dump(exclude_none=True))
        self._unwritten_rounds[checked.round] = None if self.failure or self.path is None else checked

    def _clients(self) -> list[Client]:
        return [timeline.client(id) for id, timeline in self._timelines.items()]

    def _gone(self) -> list[str]:
        return sorted(self._former_ids.difference(self._timelines))

    # The trace on disk

    def _open_writer(self) -> Writer:
        if self._writer is None:
            assert self.path is not None
            self._writer = Writer(self.path, self.run)
        return self._writer

    def _append(self) -> None:
        """Journal the rounds that are new or changed, and with the first of them the clients that are."""
        writer, clients, changes = self._open_writer(), [], {}
        timelines = {id: self._timelines[id] for id in self._unwritten_ids if id in self._timelines}
        for id, timeline in timelines.items():
            if timeline.unsaved and timeline.unsaved == len(timeline.stages) - 1:
                changes[id] = timeline.change(timeline.unsaved)
            elif timeline.unsaved is not None:
                clients.append(timeline.client(id))
        # New ids go in with the first round and old ones out with the last, so that every step leaves a valid trace.
        for number in sorted(self._unwritten_rounds):
            round = self._unwritten_rounds[number] or Round.model_validate(self._get(number))
            dropped = self._gone() if len(self._unwritten_rounds) == 1 else []
            writer.append(round, clients, self.run, changes=changes, dropped=dropped)
            del self._unwritten_rounds[number]
            self._former_ids.difference_update(dropped)
            for timeline in timelines.values():
                timeline.unsaved = None
            self._unwritten_ids.clear()
            timelines, clients, changes = {}, [], {}

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
            self.failure = None
            self._retry_at = 0
        except OSError as error:
            self.failure = error.with_traceback(None)
            self._retry_at = len(self._unwritten_rounds) * 9 // 8
            self._unwritten_rounds = dict.fromkeys(self._unwritten_rounds)
        finally:
            if self._writer is not None:  # It moves to a new name if someone replaces its file.
                self.path = self._writer.path
