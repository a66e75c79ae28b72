"""Every column of a trace, each able to say where in the trace one of its rows is."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.format.columns import Choice, Column, Lists, Maps, Mask, Ragged, Table
from tracekit.format.encoding import Shape, shape_of
from tracekit.format.findings import Finding, quote
from tracekit.format.trace import Trace
from tracekit.schema import Client, Round, Run

LISTED = 100


@dataclass(frozen=True)
class Place:
    """A column, with its shape (`None` in a later version's field) and the column that holds it."""

    name: str
    column: Column
    shape: Shape | None
    parent: "Place | None" = None

    def __getitem__(self, name: str) -> "Place":
        column = self.column.columns[name] if isinstance(self.column, Table) else getattr(self.column, name)
        shape = Shape("text") if name == "keys" else self.shape and self.shape.members.get(name)
        return Place(name, column, shape, self)

    def walk(self) -> Iterator["Place"]:
        """This column and all inside it, but for those that hold no value."""
        column = self.column
        if len(column) and (column.known is None or column.known.any()):
            yield self
            inner = {Lists: ["items"], Maps: ["keys", "values"]}.get(type(column), [])
            for name in column.columns if isinstance(column, Table) else inner:
                yield from self[name].walk()

    def value(self, row: int) -> str:
        return quote(self.column.read(row, row + 1)[0])

    def findings(self, rule: str, wrong: Mask, problem: Callable[[int], str]) -> Iterator[Finding]:
        """A finding for each of the first wrong rows, and one that counts the rest."""
        if not wrong.any():
            return
        rows = np.flatnonzero(wrong)
        for row in rows[:LISTED].tolist():
            yield Finding(rule, self.describe(row), problem(row))
        if (rest := len(rows) - LISTED) > 0:
            first = int(rows[LISTED])
            yield Finding(rule, self.describe(first), f"{problem(first)}, the first of {rest:,} more like this", rest)

    def describe(self, row: int) -> str:
        """The row's path as in the JSON form, with the round and client that it is about."""
        path, about = self._trace_back(row)
        return f"{path} ({', '.join(about)})" if about else path

    def _trace_back(self, row: int) -> tuple[str, list[str]]:
        about = []
        if isinstance(self.column, Table) and self.shape:
            names = {"id": "client", "round": "round"}
            about = [f"{word} {self[name].value(row)}" for name, word in names.items() if name in self.shape.members]
        if self.parent is None:
            return f"{self.name}[{row}]" if about else self.name, about
        outer, step = self.parent.column, f".{self.name}"
        if isinstance(outer, Ragged):
            entry, row = row, int(np.searchsorted(outer.offsets, row, "right")) - 1
            step = f"[{self.parent['keys'].value(entry) if isinstance(outer, Maps) else entry - outer.offsets[row]}]"
        path, outer_about = self.parent._trace_back(row)
        return path + ("" if isinstance(outer, Choice) else step), outer_about + about


def tables(trace: Trace) -> tuple[Place, Place, Place]:
    """The run, the clients and the rounds."""
    return (
        Place("run", trace.run_table, shape_of(Run)),
        Place("clients", trace.client_table, shape_of(Client)),
        Place("rounds", trace.round_table, shape_of(Round)),
    )
