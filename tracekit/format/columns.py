"""Columns: how a trace is held in memory, so that a million rows are a few arrays and not a million objects."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Column(ABC):
    """One field of many rows. Where `known` is false the row is unknown, and what is stored there means nothing."""

    known: Mask | None = field(default=None, kw_only=True)

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def _read(self, start: int, stop: int) -> list[Any]: ...

    @property
    def mask(self) -> Mask:
        """Which rows are known."""
        return np.ones(len(self), bool) if self.known is None else self.known

    def read(self, start: int = 0, stop: int | None = None) -> list[Any]:
        """Rows `start` to `stop` as plain Python values, with `None` for unknown ones."""
        stop = len(self) if stop is None else min(stop, len(self))
        if self.known is None:
            return self._read(start, stop)
        known = self.known[start:stop]
        if not known.any():
            return [None] * len(known)
        return [value if flag else None for value, flag in zip(self._read(start, stop), known.tolist(), strict=True)]


@dataclass(frozen=True, eq=False)
class Numbers(Column):
    """Flags, integers or floats."""

    values: NDArray[Any]

    def __len__(self) -> int:
        return len(self.values)

    def _read(self, start: int, stop: int) -> list[Any]:
        return self.values[start:stop].tolist()

    def floats(self) -> NDArray[np.float64]:
        """The values with NaN for unknown ones."""
        return np.where(self.mask, self.values, np.nan).astype(np.float64, copy=False)


@dataclass(frozen=True, eq=False)
class Text(Column):
    """Strings, as positions in a list of distinct names."""

    codes: Ints
    names: Sequence[str]

    def __len__(self) -> int:
        return len(self.codes)

    def _read(self, start: int, stop: int) -> list[Any]:
        return [self.names[code] for code in self.codes[start:stop].tolist()]

    @classmethod
    def of(cls, strings: Sequence[str], known: Mask | None = None) -> "Text":
        """The column with one of `strings` in each row."""
        names = list(dict.fromkeys(strings))
        if len(names) == len(strings):
            return cls(np.arange(len(names), dtype=np.int32), names, known=known)
        positions = dict(zip(names, range(len(names)), strict=True))
        return cls(np.fromiter(map(positions.__getitem__, strings), np.int32, len(strings)), names, known=known)

    def positions_in(self, names: Sequence[str]) -> Ints:
        """Each row's position in `names`, or -1 where it is unknown or not among them."""
        positions = {name: position for position, name in enumerate(names)}
        found = np.array([positions.get(name, -1) for name in self.names], np.int32)[self.codes]
        return found if self.known is None else np.where(self.known, found, -1)

    def equals(self, name: str) -> Mask:
        return self.positions_in([name]) == 0


@dataclass(frozen=True, eq=False)
class Ragged(Column):
    """Rows of varying length: row `i` has the entries `offsets[i]` to `offsets[i + 1]`."""

    offsets: Ints

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def owners(self) -> Ints:
        """The row that each entry belongs to."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    def _split(self, entries: Column, start: int, stop: int) -> list[list[Any]]:
        bounds = self.offsets[start : stop + 1]
        flat = entries.read(int(bounds[0]), int(bounds[-1]))
        return [flat[low:high] for low, high in pairwise((bounds - bounds[0]).tolist())]


@dataclass(frozen=True, eq=False)
class Lists(Ragged):
    """A list in each row."""

    items: Column

    def _read(self, start: int, stop: int) -> list[Any]:
        return self._split(self.items, start, stop)


@dataclass(frozen=True, eq=False)
class Maps(Ragged):
    """A mapping from names to values in each row."""

    keys: Text
    values: Column

    def _read(self, start: int, stop: int) -> list[Any]:
        pairs = zip(self._split(self.keys, start, stop), self._split(self.values, start, stop), strict=True)
        return [dict(zip(keys, values, strict=True)) for keys, values in pairs]


C = TypeVar("C", bound=Column)


def expect(column: Column, kind: type[C]) -> C:
    """`column`, typed as the kind that the schema gives it."""
    if not isinstance(column, kind):
        raise TypeError(f"expected {kind.__name__}, found {type(column).__name__}")
    return column


@dataclass(frozen=True, eq=False)
class Table(Column):
    """A record in each row: named columns of one length."""

    length: int
    columns: Mapping[str, Column]

    def __len__(self) -> int:
        return self.length

    def _read(self, start: int, stop: int) -> list[Any]:
        if not self.columns:
            return [{} for _ in range(start, stop)]
        fields = (column.read(start, stop) for column in self.columns.values())
        return [dict(zip(self.columns, row, strict=True)) for row in zip(*fields, strict=True)]

    def numbers(self, name: str) -> Numbers:
        return expect(self.columns[name], Numbers)

    def text(self, name: str) -> Text:
        return expect(self.columns[name], Text)

    def lists(self, name: str) -> Lists:
        return expect(self.columns[name], Lists)

    def maps(self, name: str) -> Maps:
        return expect(self.columns[name], Maps)

    def table(self, name: str) -> "Table":
        """The records in a field, or in all of a field's lists one after the other."""
        column = self.columns[name]
        return expect(column.items if isinstance(column, Lists) else column, Table)


@dataclass(frozen=True, eq=False)
class Choice(Table):
    """Values of several types: a column for each type, of which exactly one is known in each known row."""

    def _read(self, start: int, stop: int) -> list[Any]:
        rows: list[Any] = [None] * (stop - start)
        for column in self.columns.values():
            if column.known is None or column.known[start:stop].any():
                rows = [old if new is None else new for old, new in zip(rows, column.read(start, stop), strict=True)]
        return rows


def offsets_of(lengths: Sequence[int] | Ints | Mask) -> Ints:
    """Where each row of a ragged column starts, and where the last one ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def take(column: C, rows: Ints) -> C:
    """The column of the given rows, in that order."""
    parts: dict[str, Any] = {"known": None if column.known is None else _pick(column.known, rows)}
    if isinstance(column, Numbers):
        parts["values"] = _pick(column.values, rows)
    elif isinstance(column, Text):
        parts["codes"] = _pick(column.codes, rows)
    elif isinstance(column, Table):
        parts.update(length=len(rows), columns={name: take(inner, rows) for name, inner in column.columns.items()})
    elif isinstance(column, Ragged):
        starts = column.offsets[rows]
        lengths = column.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        entries = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return with_entries(replace(column, **parts), offsets, entries)
    return replace(column, **parts)


def with_entries(column: C, offsets: Ints, entries: Ints) -> C:
    """A ragged column that has these offsets into a selection of its entries."""
    names = ["keys", "values"] if isinstance(column, Maps) else ["items"]
    parts: dict[str, Any] = {name: take(getattr(column, name), entries) for name in names}
    parts["offsets"] = offsets
    return replace(column, **parts)


def _pick(array: np.ndarray, rows: Ints) -> np.ndarray:
    # A blank column is one value seen many times, and should go on taking no memory.
    return np.broadcast_to(array[:1], len(rows)) if array.strides == (0,) and len(array) else array[rows]
