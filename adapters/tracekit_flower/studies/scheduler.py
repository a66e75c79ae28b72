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
from typing import Any

from tracekit.errors import ReplayError, TracekitError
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


@dataclass(frozen=True)
class _MissingRun:
    arm: str
    trace: Path
    output: Path
    settings: Mapping[str, Any]

    def make(self, count_round: Callable[[], object]) -> list[logs.Note]:
        """Replay the trace, and return the warnings. The study has said the rest itself."""

        def on_round(round: Round) -> None:
            if round.round > 0:
                count_round()

        notes: list[logs.Note] = []
        remove(self.output)
        try:
            with logs.collected(notes):
                replay(self.trace, self.output, on_round=on_round, **self.settings)
        except TracekitError as error:
            raise type(error)(f"In the arm {self.arm}: {error}") from None
        return [(level, text) for level, text in notes if level >= logging.WARNING]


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
                    self._missing.append(_MissingRun(arm, self._folder.path / source, path, cell.settings))
                    runs += 1
                    rounds += cell.rounds
                self._paths[cell.key] = path
            self._arms[arm] = [self._paths[cell.key] for cell in row]
        if reused:
            log.info("Resuming with %s made earlier, and %s to go.", counted(reused, "run"), f"{runs:,}")
        self._update(runs=self._progress.runs + runs, rounds=self._progress.rounds + rounds)

    def first(self) -> Path:
        """The first run, finished. It shows which metrics there are, before hours go into the others."""
        path = next(iter(self._paths.values()))
        if self._missing and self._missing[0].output == path:
            self._make(self._at_once)
        return path

    def finish(self) -> dict[str, list[Path]]:
        """Each arm's runs, by pair."""
        self._make(len(self._missing))
        return self._arms

    def _make(self, count: int) -> None:
        runs, self._missing = self._missing[:count], self._missing[count:]
        if min(self._at_once, len(runs)) > 1:
            self._make_in_workers(deque(runs))
        else:
            for run in runs:
                self._count_run(run.make(self._count_round))

    def _make_in_workers(self, runs: deque[_MissingRun]) -> None:
        size, total = min(self._at_once, len(runs)), self._progress.runs_done + len(runs)
        # What the workers' threads leave for this one to do, so that `on_progress` is called here and can stop all.
        steps: SimpleQueue[Callable[[], None]] = SimpleQueue()

        def start(worker: Worker) -> None:
            run = runs.popleft()
            run = replace(run, settings={**run.settings, "workers": self._cores // size})
            call = worker.submit(portable(run.make), partial(steps.put, self._count_round))
            call.add_done_callback(lambda call: steps.put(partial(finish, worker, run, call)))

        def finish(worker: Worker, run: _MissingRun, call: Future[list[logs.Note]]) -> None:
            try:
                warnings = call.result()
            except WorkerDiedError:
                advice = "If memory ran out, try again with fewer --workers."
                raise ReplayError(f"A run of the arm {run.arm} died. {advice}") from None
            except WorkerError as error:
                raise ReplayError(f"A run failed:\n{error}") from None
            if runs:
                start(worker)
            self._count_run(warnings)

        with ExitStack() as stack:
            for _ in range(size):
                worker = Worker(forkserver.slow_imports())
                stack.callback(worker.kill)
                start(worker)
            while self._progress.runs_done < total:
                steps.get()()

    def _count_round(self) -> None:
        self._update(rounds_done=self._progress.rounds_done + 1)

    def _count_run(self, warnings: Sequence[logs.Note]) -> None:
        for level, text in warnings:
            self._log_once(level, text)
        self._update(runs_done=self._progress.runs_done + 1)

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
