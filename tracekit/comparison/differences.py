"""The reasons why two traces are not the same."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from tracekit.comparison.matching import unequal_entries
from tracekit.format.columns import Column, Ints, Maps
from tracekit.wording import shortened

_NAMED_METRICS = 20


@dataclass(frozen=True)
class Difference:
    """One kind of difference: in what, in how many clients, rounds or client-rounds, and the first such place."""

    what: str
    count: int
    unit: str
    example: str


def contrast(a: Column, row_a: int, b: Column, row_b: int, key: str | None = None) -> str:
    """The values of two rows that differ, in words. For mappings, the values under `key`."""
    values = [column.read(row, row + 1)[0] for column, row in ((a, int(row_a)), (b, int(row_b)))]
    if key is not None:
        values = [value.get(key) for value in values]
    x, y = values
    if isinstance(x, list) and isinstance(y, list):
        if len(x) != len(y):
            return f"a list of {len(x)} in A, of {len(y)} in B"
        item = next(i for i, (p, q) in enumerate(zip(x, y, strict=True)) if p != q and (p == p or q == q))
        return f"item {item} is {x[item]} in A, {y[item]} in B"
    x, y = (("absent" if key else "unknown") if value is None else shortened(repr(value), 40) for value in values)
    return f"{x} in A, {y} in B"


def metric_differences(
    prefix: str, unit: str, a: Maps, rows_a: Ints, b: Maps, rows_b: Ints, place: Callable[[int], str]
) -> Iterator[Difference]:
    """A difference for each metric that has one in paired rows. `place` names a row of `a`."""
    pairs, keys, names = unequal_entries(a, rows_a, b, rows_b)
    distinct = np.flatnonzero(np.bincount(keys))
    for position, key in enumerate(distinct[: _NAMED_METRICS + 1]):
        found = pairs[keys == key]
        first, what, count = found.min(), f"{prefix}{names[key]}", len(found)
        example = f"{place(rows_a[first])}: {contrast(a, rows_a[first], b, rows_b[first], names[key])}"
        if position == _NAMED_METRICS:
            count, example = len(np.unique(pairs[keys >= key])), f"{what}, {example}"
            what = f"{len(distinct) - _NAMED_METRICS:,} more"
        yield Difference(what, count, unit, example)
