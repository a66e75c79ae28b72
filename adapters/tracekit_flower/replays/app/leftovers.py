"""The files that a recorded run left in the app's folder as its state, from which a replay must not start.

Only a file that changed after the run began can be one. It is state if the app writes it again although it is there,
or if the run wrote it when every client had its data already. So are the files that differ from it only by a number.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format import load
from tracekit.format.trace import Trace
from tracekit.statistics.rounds import row_rounds
from tracekit.wording import counted, listed
from tracekit_flower.project import Project, files_of
from tracekit_flower.replays.app.configs import Configs, is_recording_of
from tracekit_flower.replays.app.short_run import Outcome, ShortRun
from tracekit_flower.replays.app.splits import split_into

log = logging.getLogger("tracekit")
_MOST_ROUNDS, _MOST_TURNS = 10, 200
_MOST_TRIES = 6
_START_IS_WITHIN = 1.0  # A trace has its start in whole seconds.


def find_leftovers(project: Project, trace: Trace, configs: Configs, allowed: Sequence[Path]) -> frozenset[Path]:
    """The files and folders to leave out of the app's mirrors, relative to its folder."""
    started = _start_of(project, trace)
    changed = {} if started is None else _changed_after(started, project.folder, allowed)
    if not changed:
        return frozenset()
    run = _short_run(project, trace, configs, allowed)
    with_all = run.without(())
    begin, end = _after_first_turns(trace)
    rewritten = _numbered_like(with_all.written, changed)
    late = _numbered_like((name for name, time in changed.items() if begin < time <= end), changed)
    state = rewritten | late
    left_out = state if with_all.failure else _dispensable(run, rewritten, late)
    if files := sorted(map(str, left_out & state)):
        what = counted(len(files), "file")
        log.info("The replay starts without %s that the recorded run left behind: %s.", what, listed(files, 5))
    if needed := sorted(map(str, rewritten - left_out)):
        log.warning(
            "The recorded run changed %s, but the app does not start without, so the replay begins with what is there "
            "now. To begin as the recording did, put back what was there before it.",
            listed(needed, 5),
        )
    return frozenset(left_out)


def _dispensable(run: ShortRun, rewritten: set[Path], late: set[Path]) -> set[Path]:
    """As much of the state as the app can do without, less what it turns out only to prepare."""
    state = rewritten | late
    for _ in range(_MOST_TRIES):
        if not state:
            break
        outcome = run.without(state)
        if not outcome.failure:
            return state - _numbered_like(outcome.remade - rewritten, state)
        if named := _named_in(outcome, state):
            state = state - _numbered_like(named, state)
            continue
        folders = _emptied(run.project.folder, state)  # An app may resume whenever its folder of checkpoints exists.
        if folders and not run.without(state | folders).failure:
            return state | folders
        state = state & rewritten if state - rewritten else set()
    return set()


def _named_in(outcome: Outcome, names: Iterable[Path]) -> list[Path]:
    return [name for name in names if re.search(rf"(?<![\w-]){re.escape(name.name)}\b", outcome.failure or "")]


def _emptied(folder: Path, names: set[Path]) -> set[Path]:
    parents = {name.parent for name in names} - {Path()}
    return {each for each in parents if all(each / entry.name in names for entry in (folder / each).iterdir())}


def _numbered_like(examples: Iterable[Path], names: Iterable[Path]) -> set[Path]:
    """Those of `names` that are among the `examples` but for their numbers, such as a client's or a round's."""

    def pattern(name: Path) -> str:
        return re.sub(r"\d+(\.\d+)*", "0", str(name))

    patterns = set(map(pattern, examples))
    return {name for name in names if pattern(name) in patterns}


def _start_of(project: Project, trace: Trace) -> float | None:
    """When the trace's run began, if that was a real run of this app."""
    run = trace.run
    if not run.started or run.source == "replay" or not is_recording_of(project, run):
        return None
    try:
        return datetime.fromisoformat(run.started).timestamp()
    except ValueError:
        return None


def _changed_after(start: float, folder: Path, allowed: Sequence[Path]) -> dict[Path, float]:
    """The seconds after `start` at which each file last changed. What the user lets the app change stays as it is."""
    times = {}
    for file in _app_files(folder, allowed):
        if (time := file.stat().st_mtime - start) >= 0 and not _is_trace(file):
            times[file.relative_to(folder)] = time
    return times


def _app_files(folder: Path, allowed: Sequence[Path]) -> Iterator[Path]:
    """Without the app's code, and the folders that tracekit has filled."""

    def takes(path: Path) -> bool:
        is_collected = path.name.endswith("-files") and path.with_name(f"{path.name[:-6]}.h5").exists()
        is_ours = path.is_dir() and (is_collected or (path / "study.json").exists())
        return not (is_ours or path.is_symlink() or any(map(path.is_relative_to, allowed)))

    files = filter(Path.is_file, files_of(folder, takes))
    return (file for file in files if file.suffix != ".py" and file.name != "pyproject.toml")


def _is_trace(file: Path) -> bool:
    if file.suffix != ".h5":
        return False
    try:
        load(file)
    except (TracekitError, OSError):
        return False
    return True


def _after_first_turns(trace: Trace) -> tuple[float, float]:
    """The seconds of the run in which no client was new to training or to evaluation, and so fetched its data."""
    rounds, rows = trace.round_table, trace.client_round_table
    ends = rounds.numbers("start").floats() + rounds.numbers("seconds").floats() + _START_IS_WITHIN
    if not len(rows) or np.isnan(ends).all():
        return 0, 0
    kinds = 2 * rows.text("id").codes.astype(np.int64) + rows.text("phase").equals("train")
    last_new = row_rounds(trace)[np.unique(kinds, return_index=True)[1]].max()
    return float(ends[rounds.numbers("round").values == last_new][0]), float(np.nanmax(ends))


def _short_run(project: Project, trace: Trace, configs: Configs, allowed: Sequence[Path]) -> ShortRun:
    """With a client that trained in the recording, so that it has no data to prepare."""
    rows = trace.client_round_table
    ids = rows.text("id")
    trained = {ids.names[code] for code in np.unique(ids.codes[rows.text("phase").equals("train")])}
    client = next((client for client, name in enumerate(configs.ids) if name in trained), 0)
    recorded = int(trace.round_table.numbers("round").values.max(initial=1))
    rounds = max(min(recorded, _MOST_ROUNDS, _MOST_TURNS // len(configs.ids)), 1)
    split = split_into(len(trace.ids), configs, trace.ids)
    return ShortRun(project, replace(configs, split=split), client, rounds, allowed)
