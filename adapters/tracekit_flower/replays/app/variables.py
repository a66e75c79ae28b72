"""The tables in an app's variables: seeing them line by line, as a debugger does, and narrowing them to some rows.

An app need not hand its samples to any function that could be patched before it counts or scales them. But it does
hold them in a variable, and all that it works out from a narrowed one is the client's own.
"""

import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.schema import Phase
from tracekit_flower.replays.app import tables

_MOST_VISITS = 3  # A line that runs more often is in a loop over batches.
_MOST_DEPTH = 3


class Line(NamedTuple):
    """A line of the app's code, before it runs."""

    file: str
    function: str
    number: int


class Spot(NamedTuple):
    """A variable at a line. `path` is its name, and then the keys or attributes that lead to a table in it."""

    line: Line
    path: tuple[str | int, ...]


class Sighting(NamedTuple):
    spot: Spot
    size: int
    table: Any


@contextmanager
def _tracing(folder: Path, visit: Callable[[FrameType, Line], None]) -> Iterator[None]:
    """Call `visit` before each line of the functions in `folder`."""
    prefix = f"{folder}{os.sep}"

    def on_call(frame: FrameType, event: str, argument: Any) -> Any:
        code = frame.f_code
        return on_line if code.co_filename.startswith(prefix) and code.co_name != "<module>" else None

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            code = frame.f_code
            visit(frame, Line(code.co_filename.removeprefix(prefix), code.co_qualname, frame.f_lineno))
        return on_line

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


class Survey:
    """The tables that the code in `folder` holds during one call, in the order in which it comes by them."""

    def __init__(self, folder: Path, on_sighting: Callable[[Sighting], None] = lambda sighting: None) -> None:
        self.sightings: list[Sighting] = []
        self._folder, self._on_sighting = folder, on_sighting
        self._visits: Counter[Line] = Counter()

    @contextmanager
    def active(self) -> Iterator[None]:
        with _tracing(self._folder, self.visit):
            yield

    def visit(self, frame: FrameType, line: Line) -> None:
        self._visits[line] += 1
        if self._visits[line] > _MOST_VISITS:
            return
        own = dict(frame.f_locals)
        # A global that holds tables, and is none itself, is a cache. Its keys differ from client to client.
        shared = [(name, frame.f_globals.get(name)) for name in frame.f_code.co_names if name not in own]
        for depth, variables in ((_MOST_DEPTH, own.items()), (0, shared)):
            for name, value in variables:
                for path, size, table in self._tables_in(value, (name,), depth):
                    self.sightings.append(Sighting(Spot(line, path), size, table))
                    self._on_sighting(self.sightings[-1])

    def _tables_in(self, value: Any, path: tuple[Any, ...], depth: int) -> Iterator[tuple[tuple[Any, ...], int, Any]]:
        size = _length(value)
        if size is not None:
            yield path, size, value
        elif depth:
            for key, part in self._parts(value):
                yield from self._tables_in(part, (*path, key), depth - 1)

    def _parts(self, value: Any) -> list[tuple[Any, Any]]:
        kind = type(value)
        if kind is list or (issubclass(kind, tuple) and len(value) <= tables.MOST_PARTS):
            return list(enumerate(value))
        if issubclass(kind, dict):
            pairs = dict.items(value) if len(value) <= tables.MOST_PARTS else ()
            return [(key, part) for key, part in pairs if isinstance(key, str)]
        file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
        if kind is SimpleNamespace or file.startswith(str(self._folder)):
            return list(getattr(value, "__dict__", {}).items())
        return []


def _length(value: Any) -> int | None:
    with suppress(Exception):  # The app may be in the middle of making it.
        return tables.length(value)
    return None


class Cut(NamedTuple):
    """A spot that holds one row for each of the app's samples for a phase."""

    spot: Spot
    phase: Phase


class Narrowing:
    """Narrows the tables at `cuts` to `rows`, each once and if it has all of its phase's `sizes` rows.

    With `recounts`, a number beside such a table that is its length becomes the new length.
    It calls `on_done` after the last. What outlives the call is put back at the end.
    """

    def __init__(
        self,
        folder: Path,
        cuts: Sequence[Cut],
        sizes: Mapping[Phase, int],
        rows: Mapping[Phase, NDArray[np.int64]],
        recounts: bool,
        on_done: Callable[[], None] = lambda: None,
    ) -> None:
        self._recounts = recounts
        self.made: list[Cut] = []
        self._folder, self._sizes, self._rows, self._on_done = folder, sizes, rows, on_done
        self._waiting: dict[Line, list[Cut]] = {}
        for cut in cuts:
            self._waiting.setdefault(cut.spot.line, []).append(cut)
        self._undo, self._trace = ExitStack(), ExitStack()

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._undo, self._trace:
            self._trace.enter_context(_tracing(self._folder, self._visit))
            yield

    @contextmanager
    def surveyed(self, survey: Survey) -> Iterator[None]:
        """Like `active`, while `survey` sees each line before it is narrowed."""

        def visit(frame: FrameType, line: Line) -> None:
            survey.visit(frame, line)
            self._visit(frame, line)

        with self._undo, _tracing(self._folder, visit):
            yield

    def _visit(self, frame: FrameType, line: Line) -> None:
        if line not in self._waiting:
            return
        own = frame.f_locals  # Each further look at it would undo the changes so far.
        for cut in dict.fromkeys(self._waiting[line]):
            name, *keys = cut.spot.path
            scope: Any = own if name in own else frame.f_globals
            narrowed = self._narrowed(scope.get(name), keys, cut.phase)
            if narrowed is not None:
                if scope is not own:
                    self._undo.callback(scope.__setitem__, name, scope[name])
                scope[name] = narrowed
                own.update(self._new_counts(own, cut.phase))
                self.made.append(cut)
                self._waiting[line].remove(cut)
        if not self._waiting[line]:
            del self._waiting[line]
        if not self._waiting:
            self._trace.close()
            self._on_done()

    def _narrowed(self, value: Any, keys: Sequence[Any], phase: Phase) -> Any:
        """`value` with the table under `keys` narrowed, or None if there is no whole one."""
        if not keys:
            return tables.take(value, self._rows[phase]) if _length(value) == self._sizes[phase] else None
        key, is_sequence = keys[0], isinstance(value, list | tuple)
        parts = dict(enumerate(value)) if is_sequence else value if isinstance(value, dict) else _attributes(value)
        narrowed = self._narrowed(parts.get(key), keys[1:], phase)
        if narrowed is None:
            return None
        changes = {key: narrowed} | self._new_counts(parts, phase)
        if not is_sequence:
            self._undo.callback(parts.update, {name: parts[name] for name in changes})
        parts.update(changes)
        return getattr(value, "_make", type(value))(parts.values()) if is_sequence else value

    def _new_counts(self, variables: Mapping[Any, Any], phase: Phase) -> dict[Any, int]:
        counts = [name for name, value in variables.items() if type(value) is int and value == self._sizes[phase]]
        return dict.fromkeys(counts if self._recounts else (), len(self._rows[phase]))


def _attributes(value: Any) -> dict[str, Any]:
    return getattr(value, "__dict__", {})
