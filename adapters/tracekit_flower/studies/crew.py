"""Whole replays side by side, one a core. Cores that shared a replay would wait for each round's slowest client."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from traceback import format_exc
from typing import Any

from tracekit.errors import ReplayError, TracekitError
from tracekit.format import remove
from tracekit_flower.engines import logs
from tracekit_flower.engines.briefing import Briefing, brief
from tracekit_flower.engines.lines import BROKEN, Line
from tracekit_flower.engines.workers import Worker
from tracekit_flower.replays.run import replay


@dataclass(frozen=True)
class Task:
    """One replay to be made."""

    arm: str
    trace: Path
    output: Path
    rounds: int
    settings: Mapping[str, Any]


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


# A run sends None after each round, a note, the error that stopped it, or True at its end.
Event = None | bool | logs.Note | Exception


class Crew:
    """Runs tasks on `cores` cores, and keeps count. With `together` off, one run at a time has them all."""

    def __init__(self, cores: int, *, together: bool, on_progress: Callable[[Progress], object] | None) -> None:
        self.cores, self.seats, self.on_progress = cores, cores if together else 1, on_progress
        self.progress, self._start = Progress(), time.monotonic()

    def expect(self, tasks: Sequence[Task]) -> None:
        rounds = sum(task.rounds for task in tasks)
        self._update(runs=self.progress.runs + len(tasks), rounds=self.progress.rounds + rounds)

    def run(self, tasks: Sequence[Task], on_note: Callable[[logs.Note], object]) -> None:
        def handle(task: Task, event: Event) -> None:
            if isinstance(event, Exception):
                raise event
            if isinstance(event, tuple):
                on_note(event)
            elif event:
                self._update(runs_done=self.progress.runs_done + 1)
            else:
                self._update(rounds_done=self.progress.rounds_done + 1)

        if (seats := min(self.seats, len(tasks))) < 2:
            for task in tasks:
                _perform(task, partial(handle, task))
            return
        shared = [replace(task, settings={**task.settings, "workers": self.cores // seats}) for task in tasks]
        with closing(_side_by_side(shared, seats)) as events:
            for task, event in events:
                handle(task, event)

    def _update(self, **fields: int) -> None:
        self.progress = replace(self.progress, seconds=time.monotonic() - self._start, **fields)
        if self.on_progress:
            self.on_progress(self.progress)


def _perform(task: Task, send: Callable[[Event], object]) -> None:
    said: list[logs.Note] = []
    remove(task.output)
    try:
        with logs.collected(said):
            replay(task.trace, task.output, on_round=lambda round: round.round and send(None), **task.settings)
    except TracekitError as error:
        send(type(error)(f"In the arm {task.arm}: {error}"))
    else:
        # The study has announced its runs itself, so only what went wrong in one is news.
        for note in said:
            if note[0] >= logging.WARNING:
                send(note)
        send(True)


def _serve(briefing: Briefing, line: Line) -> None:
    """In a worker process."""
    try:
        briefing.load()(line.send)
    except OSError as error:
        line.send(error)
    except Exception:
        line.send(ReplayError(f"A run failed:\n{format_exc()}"))


def _side_by_side(tasks: Sequence[Task], seats: int) -> Generator[tuple[Task, Event], None, None]:
    """The events of all tasks as they happen. Closing it ends the workers, and so does this process's death."""
    waiting = [(task, brief(partial(_perform, task), 0)) for task in reversed(tasks)]
    events: queue.SimpleQueue[tuple[Task, Event]] = queue.SimpleQueue()

    def feed(line: Line) -> None:
        with suppress(IndexError):
            while True:
                (task, briefing), event = waiting.pop(), None
                try:
                    line.send(partial(_serve, briefing))
                    while event is not True:
                        events.put((task, event := line.receive()))
                except BROKEN:
                    died = f"A run of the arm {task.arm} died. If memory ran out, try again with fewer --workers."
                    events.put((task, ReplayError(died)))
                    return

    workers = [Worker() for _ in range(seats)]
    threads = [threading.Thread(target=feed, args=(worker.line,), daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for _ in tasks:
            event: Event = None
            while event is not True:
                task, event = events.get()
                yield task, event
    finally:
        for worker in workers:
            worker.hang_up()
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join()
        for worker in workers:
            worker.kill()
