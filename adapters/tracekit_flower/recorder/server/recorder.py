"""The recorder of one run."""

import platform
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import flwr
from flwr.serverapp import Grid

from tracekit.files import PathLike
from tracekit.format import Writer
from tracekit.format.trace import Trace
from tracekit.schema import Round, Run
from tracekit_flower.recorder.server.book import Book
from tracekit_flower.recorder.server.grid import RecordingGrid
from tracekit_flower.recorder.server.guard import Guard, passing_errors
from tracekit_flower.recorder.server.hooks import current_watcher, watching
from tracekit_flower.recorder.server.ledger import Ledger, OpenWriter
from tracekit_flower.recorder.server.notes import Notes
from tracekit_flower.recorder.server.roster import Roster
from tracekit_flower.recorder.server.watcher import Watcher


class Recorder:
    """Records the run inside its `with` block, whose messages go through `grid(...)`.

    Parameters
    ----------
    path
        Where the trace goes. If that is taken, it gets a number. None keeps the trace in memory only.
    run
        What is known about the run. The start, the versions and the strategy are added unless they are given.
    client_ids
        The clients' ids by node id, where they are known in advance. All are listed, in this order.
    label_names
        The trace's name for each label that clients report.
    amend
        Changes a round before it is stored, which in a loop of the app's own can happen more than once.
    on_round
        Called once with each finished round. Its exceptions, and those of `amend`, reach the app.
    open_writer
        Claims `path`. A process that may not write there passes one that has another process do so.
    """

    def __init__(
        self,
        path: PathLike | None = None,
        *,
        run: Run | None = None,
        client_ids: Mapping[int, str] | None = None,
        label_names: Mapping[str, str] | None = None,
        amend: Callable[[Round], Round] | None = None,
        on_round: Callable[[Round], object] | None = None,
        open_writer: OpenWriter = Writer,
    ) -> None:
        self.notes = Notes()
        self.guard = Guard(self.notes)
        target = None if path is None else Path(path).expanduser().absolute()
        roster = Roster(client_ids or {}, self.notes)
        self._ledger = Ledger(target, _started(run or Run(source="deployment")), roster, self.notes, open_writer)
        callbacks = passing_errors(amend or (lambda stored: stored)), passing_errors(on_round or (lambda stored: None))
        self.book = Book(self._ledger, label_names or {}, *callbacks)
        self.watcher = Watcher(self.book, self.guard)
        self.patches = ExitStack()
        self._grids: list[RecordingGrid] = []
        self._trace: Trace | None = None

    def __enter__(self) -> Self:
        if self.path is not None:
            self.guard(self._ledger.open)
        self.patches.enter_context(watching(self.watcher))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        finished = False
        try:
            if kind is None:
                for grid in self._grids:
                    self.guard(grid.collect_late_names)
                self.guard(self.book.conclude)
                finished = True
        finally:
            self.patches.close()
            self.update_run(finished=finished)
            self.guard(self._ledger.rename)
            self.guard(self._ledger.close)
            self.guard.closed = True

    def grid(self, inner: Grid, *, roll_call: bool = False) -> Grid:
        """A Grid that works as `inner` does, and is recorded. A `roll_call` asks recorded clients for their ids."""
        grid = RecordingGrid(inner, self.book, self.guard, roll_call)
        self.guard(self.patches.enter_context, grid.watch_polls())
        self.book.list_nodes = lambda: list(inner.get_node_ids())
        self._grids.append(grid)
        return grid

    def begin_round(self, number: int) -> None:
        """Say that the messages from now on are those of round `number`, whatever they say themselves."""
        self.guard(self.book.announce, number)

    def update_run(self, **fields: Any) -> None:
        """Change fields of the trace's `Run`. They are stored with the next round, and at the end."""
        self._ledger.run = Run(**{**self._ledger.run.model_dump(), **fields})
        self._trace = None

    @property
    def round(self) -> int:
        """The number of the round in progress."""
        return self.book.number

    @property
    def path(self) -> Path | None:
        """The file that the trace is in."""
        return self._ledger.path

    @property
    def failure(self) -> OSError | None:
        """Why the latest write failed, if it did."""
        return self._ledger.failure

    @property
    def saved_rounds(self) -> int:
        """How many rounds are on disk, not counting round 0. After a `failure` that is fewer than `trace` has."""
        return self._ledger.saved_rounds()

    @property
    def trace(self) -> Trace:
        """The rounds stored so far."""
        with self.guard.lock:
            if self._trace is None or not self.guard.closed:
                self._ledger.rename()
                self._trace = self._ledger.trace()
            return self._trace


def _started(run: Run) -> Run:
    software = {"python": platform.python_version(), "flwr": flwr.__version__, "tracekit": version("fl-tracekit")}
    if torch := getattr(sys.modules.get("torch"), "__version__", None):
        software["torch"] = str(torch)
    started = run.started or datetime.now(UTC).isoformat(timespec="seconds")
    return run.model_copy(update={"started": started, "finished": False, "software": software | run.software})


def record_metrics(metrics: Mapping[str, Any]) -> None:
    """Add central metrics to the round in progress, from a loop that evaluates the model by itself.

    Before the first round they go into round 0. When nothing is being recorded, this does nothing.
    """
    if watcher := current_watcher():
        watcher.guard(watcher.book.add_metrics, "central", metrics)
        if not watcher.book.steered:
            watcher.guard(watcher.book.checkpoint)
