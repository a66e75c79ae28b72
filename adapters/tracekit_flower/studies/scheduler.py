"""Which of a study's runs are there already, and making the rest.

They are made side by side, one a core. Cores that shared a replay would wait for each round's slowest client.
"""

import logging
import re
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

from tracekit.errors import TracekitError
from tracekit.format import remove
from tracekit.schema import Round
from tracekit.wording import counted
from tracekit_flower.engines import forkserver, logs
from tracekit_flower.engines.workers import Worker, WorkerDiedError, WorkerError, portable
from tracekit_flower.replays.run import replay
from tracekit_flower.studies.design import Cell
from tracekit_flower.studies.folder import Folder

log = logging.getLogger("tracekit")


@dataclass(frozen=True)
class Progress:
    """How far the runs that were still to be made have come."""

    runs_done: int = 0
    runs: int = 0
    rounds_done: int = 0
    rounds: int = 0
    seconds: float = 0.0

    @property
    def seconds_left(self) -> float | None:
        return self.seconds * max(self.rounds / self.rounds_done - 1, 0) if self.rounds_done else None


class _Ending(NamedTuple):
    """A run's warnings and, if it failed, why."""

    warnings: Sequence[logs.Note] = ()
    failure: str | None = None


@dataclass(frozen=True)
class _MissingRun:
    trace: Path
    output: Path
    settings: Mapping[str, Any]

    def make(self, count_round: Callable[[], object]) -> _Ending:
        """Replay the trace. Of its notes only the warnings are kept, since the study has said the rest itself."""

        def on_round(round: Round) -> None:
            if round.round > 0:
                count_round()

        notes: list[logs.Note] = []
        remove(self.output)
        try:
            with logs.collected(notes):
                replay(self.trace, self.output, on_round=on_round, **self.settings)
        except TracekitError as error:
            return _Ending(failure=str(error))
        return _Ending([(level, text) for level, text in notes if level >= logging.WARNING])


class Scheduler:
    """Makes the runs of every arm, for pairs whose traces are the files `sources` in the folder.

    Up to `at_once` runs share the `cores`.
    """

    def __init__(
        self,
        folder: Folder,
        sources: Sequence[str],
        cores: int,
        at_once: int,
        on_progress: Callable[[Progress], object] | None,
    ) -> None:
        self._folder, self._sources = folder, sources
        self._cores, self._at_once = cores, at_once
        self._on_progress = on_progress
        self._progress = Progress()
        self._started = time.monotonic()
        self._arms: dict[str, list[Path]] = {}
        self._paths: dict[str, Path] = {}
        self._missing: list[_MissingRun] = []
        self._logged: set[str] = set()
        self.failures: dict[str, str] = {}
        """For each arm of which a run failed, why the first did."""
        self._failed: dict[Path, str] = {}

    def add(self, cells: Mapping[str, Sequence[Cell]]) -> None:
        """Take on these arms. Cells with one key share a run."""
        runs = rounds = reused = 0
        for arm, row in cells.items():
            for number, (cell, source) in enumerate(zip(row, self._sources, strict=True), 1):
                for note in cell.notes:
                    self._log_once(logging.INFO, note, f"In the arm {arm}: " if self._arms else "")
                if cell.key in self._paths:
                    continue
                if path := self._folder.finished_run(cell.key):
                    reused += 1
                else:
                    path = self._folder.path / "runs" / f"{arm}-{number}-{cell.key}.h5"
                    self._missing.append(_MissingRun(self._folder.path / source, path, cell.settings))
                    runs += 1
                    rounds += cell.rounds
                self._paths[cell.key] = path
            self._arms[arm] = [self._paths[cell.key] for cell in row]
        if reused:
            log.info("Resuming with %s made earlier, and %s to go.", counted(reused, "run"), f"{runs:,}")
        self._note_failures()
        self._update(runs=self._progress.runs + runs, rounds=self._progress.rounds + rounds)

    def first(self) -> Path | None:
        """The first run that finishes. It shows which metrics there are, before hours go into the others."""
        for path in self._paths.values():
            if self._missing and self._missing[0].output == path:
                self._make(self._at_once)
            if path not in self._failed:
                return path
        return None

    def finish(self) -> dict[str, list[Path]]:
        """The runs, by pair, of each arm that did not fail."""
        self._make(len(self._missing))
        return {arm: paths for arm, paths in self._arms.items() if arm not in self.failures}

    def _make(self, count: int) -> None:
        runs, self._missing = self._missing[:count], self._missing[count:]
        if min(self._at_once, len(runs)) > 1:
            self._make_in_workers(deque(runs))
        else:
            for run in runs:
                self._count_run(run, run.make(self._count_round))

    def _make_in_workers(self, runs: deque[_MissingRun]) -> None:
        size, total = min(self._at_once, len(runs)), self._progress.runs_done + len(runs)
        # What the workers' threads leave for this one to do, so that `on_progress` is called here and can stop all.
        steps: SimpleQueue[Callable[[], None]] = SimpleQueue()

        def start(worker: Worker) -> None:
            run = runs.popleft()
            run = replace(run, settings={**run.settings, "workers": self._cores // size})
            call = worker.submit(portable(run.make), partial(steps.put, self._count_round))
            call.add_done_callback(lambda call: steps.put(partial(finish, worker, run, call)))

        def finish(worker: Worker, run: _MissingRun, call: Future[_Ending]) -> None:
            try:
                ending = call.result()
            except WorkerDiedError:
                ending = _Ending(failure="Its process died. If memory ran out, try again with fewer --workers.")
                worker = new_worker()
            except WorkerError as error:
                ending = _Ending(failure=str(error))
            if runs:
                start(worker)
            self._count_run(run, ending)

        def new_worker() -> Worker:
            worker = Worker(forkserver.slow_imports())
            stack.callback(worker.kill)
            return worker

        with ExitStack() as stack:
            for _ in range(size):
                start(new_worker())
            while self._progress.runs_done < total:
                steps.get()()

    def _count_round(self) -> None:
        self._update(rounds_done=self._progress.rounds_done + 1)

    def _count_run(self, run: _MissingRun, ending: _Ending) -> None:
        for level, text in ending.warnings:
            self._log_once(level, text)
        if ending.failure is not None:
            remove(run.output)  # It may have failed after its last round, and must not count as made.
            self._failed[run.output] = ending.failure
            self._note_failures()
        self._update(runs_done=self._progress.runs_done + 1)

    def _note_failures(self) -> None:
        for arm, paths in self._arms.items():
            causes = [self._failed[path] for path in paths if path in self._failed]
            if causes and arm not in self.failures:
                self.failures[arm] = causes[0]
                log.warning("The arm %s failed: %s", arm, causes[0])

    def _update(self, **fields: int) -> None:
        self._progress = replace(self._progress, seconds=time.monotonic() - self._started, **fields)
        if self._on_progress:
            self._on_progress(self._progress)

    def _log_once(self, level: int, text: str, prefix: str = "") -> None:
        """Dozens of runs make the same remark, with other numbers in it."""
        kind = re.sub(r"\(.*\)|[\d,]+", "", text)
        if kind not in self._logged:
            self._logged.add(kind)
            log.log(level, "%s%s", prefix, text)
