"""Which of a study's runs are there already, and making the rest."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tracekit.wording import counted
from tracekit_flower.engines.logs import Note
from tracekit_flower.studies.crew import Crew, Task
from tracekit_flower.studies.design import Cell
from tracekit_flower.studies.folder import Folder

log = logging.getLogger("tracekit")


class Runs:
    """The runs of every arm, for pairs whose traces are the files `sources` in the folder."""

    def __init__(self, folder: Folder, crew: Crew, sources: Sequence[str]) -> None:
        self._folder, self._crew, self._sources = folder, crew, sources
        self._arms: dict[str, list[Path]] = {}
        self._paths: dict[str, Path] = {}
        self._waiting: list[Task] = []
        self._said: set[str] = set()

    def add(self, cells: Mapping[str, Sequence[Cell]]) -> None:
        """Take on these arms. Cells with one key share a run."""
        tasks, known = [], len(self._paths)
        for arm, row in cells.items():
            for number, (cell, source) in enumerate(zip(row, self._sources, strict=True), 1):
                for note in cell.notes:
                    self._say((logging.INFO, note), f"In the arm {arm}: " if len(self._arms) else "")
                if cell.key not in self._paths:
                    found = self._folder.finished_run(cell.key)
                    path = self._paths[cell.key] = found or self._folder.path / "runs" / f"{arm}-{number}-{cell.key}.h5"
                    if not found:
                        tasks.append(Task(arm, self._folder.path / source, path, cell.rounds, cell.settings))
            self._arms[arm] = [self._paths[cell.key] for cell in row]
        if reused := len(self._paths) - known - len(tasks):
            log.info("Resuming with %s made earlier, and %s to go.", counted(reused, "run"), f"{len(tasks):,}")
        self._waiting += tasks
        self._crew.expect(tasks)

    def first(self) -> Path:
        """The first run, finished. It shows which metrics there are, before hours go into the others."""
        path = next(iter(self._paths.values()))
        if self._waiting and self._waiting[0].output == path:
            self._make(self._crew.seats)
        return path

    def finish(self) -> dict[str, list[Path]]:
        """Each arm's runs, by pair."""
        self._make(len(self._waiting))
        return self._arms

    def _make(self, count: int) -> None:
        tasks, self._waiting = self._waiting[:count], self._waiting[count:]
        self._crew.run(tasks, self._say)

    def _say(self, note: Note, prefix: str = "") -> None:
        """Dozens of runs make the same remark, with other numbers in it."""
        level, text = note
        if (kind := re.sub(r"\(.*\)|[\d,]+", "", text)) not in self._said:
            self._said.add(kind)
            log.log(level, "%s%s", prefix, text)
