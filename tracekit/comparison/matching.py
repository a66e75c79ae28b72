"""Pairs up the rows of two columns, finds those that differ whatever the order of rows and keys, and says how."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tracekit.format.columns import Column, Ints, Lists, Maps, Mask, Numbers, Ragged, Table, Text, expect
from tracekit.wording import shortened


class Entries(NamedTuple):
    """Entries of paired mappings: the pair that each is in, and its key as a position in `names`."""

    pairs: Ints
    keys: Ints
    names: Sequence[str]


def match(a: Ints, b: Ints) -> tuple[Ints, Ints]:
    """The positions in `a` and in `b` of the keys that both have. Neither may have a key twice."""
    if np.array_equal(a, b):
        return (np.arange(len(a)),) * 2
    _, in_a, in_b = np.intersect1d(a, b, assume_unique=True, return_indices=True)
    return in_a, in_b


def others(length: int, taken: Ints) -> Ints:
    """The positions below `length` that are not `taken`."""
    free = np.ones(length, bool)
    free[taken] = False
    return np.flatnonzero(free)


def common_codes(a: Text, b: Text) -> tuple[Ints, Ints, Sequence[str]]:
    """Both columns as positions in one list of names, and that list."""
    if a.names == b.names:
        return a.codes.astype(np.int64), b.codes.astype(np.int64), a.names
    both = Text.of([*a.names, *b.names])
    return both.codes[: len(a.names)][a.codes], both.codes[len(a.names) :][b.codes], both.names


def unequal(a: Column, rows_a: Ints, b: Column, rows_b: Ints, *, counts: bool = False) -> Mask:
    """For each pair of rows, whether they differ. NaN equals NaN; with `counts`, a key of 0 equals an absent one."""
    known_a, known_b = _known(a, rows_a), _known(b, rows_b)
    result, both = known_a != known_b, known_a & known_b
    if both.all():
        return _unequal_values(a, rows_a, b, rows_b, counts)
    if both.any():
        result[both] = _unequal_values(a, rows_a[both], b, rows_b[both], counts)
    return result


def _known(column: Column, rows: Ints) -> Mask:
    mask = column.mask
    # Most columns are known throughout or not at all, and finding that out is far cheaper than picking rows.
    return mask[rows] if mask.any() and not mask.all() else np.full(len(rows), mask.any())


def _unequal_values(a: Column, rows_a: Ints, b: Column, rows_b: Ints, counts: bool) -> Mask:
    if isinstance(a, Numbers):
        x, y = a.values[rows_a], expect(b, Numbers).values[rows_b]
        return (x != y) & ~(np.isnan(x) & np.isnan(y))
    if isinstance(a, Text):
        x, y, _ = common_codes(a, expect(b, Text))
        return x[rows_a] != y[rows_b]
    result = np.zeros(len(rows_a), bool)
    if isinstance(a, Maps):
        result[unequal_entries(a, rows_a, expect(b, Maps), rows_b, counts=counts).pairs] = True
    elif isinstance(a, Lists):
        b = expect(b, Lists)
        result = np.diff(a.offsets)[rows_a] != np.diff(b.offsets)[rows_b]
        alike = np.flatnonzero(~result)
        (pairs, items_a), (_, items_b) = _entries(a, rows_a[alike]), _entries(b, rows_b[alike])
        result[alike[pairs[unequal(a.items, items_a, b.items, items_b)]]] = True
    else:
        columns_a, columns_b = expect(a, Table).columns, expect(b, Table).columns
        for name in columns_a.keys() & columns_b.keys():
            result |= unequal(columns_a[name], rows_a, columns_b[name], rows_b)
    return result


def unequal_entries(a: Maps, rows_a: Ints, b: Maps, rows_b: Ints, *, counts: bool = False) -> Entries:
    """The keys that only one of a pair of mappings has, or under which the two have different values."""
    codes_a, codes_b, names = common_codes(a.keys, b.keys)
    width = max(len(names), 1)

    def keyed(column: Maps, rows: Ints, codes: Ints) -> tuple[Ints, Ints]:
        pairs, entries = _entries(column, rows)
        if counts:
            kept = expect(column.values, Numbers).values[entries] != 0
            if not kept.all():
                pairs, entries = pairs[kept], entries[kept]
        return pairs * width + codes[entries], entries

    (keys_a, entries_a), (keys_b, entries_b) = keyed(a, rows_a, codes_a), keyed(b, rows_b, codes_b)
    in_a, in_b = match(keys_a, keys_b)
    equal = in_a[~unequal(a.values, entries_a[in_a], b.values, entries_b[in_b])]
    keys = np.concatenate([keys_a[others(len(keys_a), equal)], keys_b[others(len(keys_b), in_b)]])
    return Entries(keys // width, keys % width, names)


def _entries(column: Ragged, rows: Ints) -> tuple[Ints, Ints]:
    """For every entry of `rows`: the position of its row in `rows`, and its own position in the column."""
    starts = column.offsets[rows].astype(np.int64)
    lengths = column.offsets[rows + 1].astype(np.int64) - starts
    pairs = np.repeat(np.arange(len(rows)), lengths)
    return pairs, np.arange(len(pairs)) + (starts - np.cumsum(lengths) + lengths)[pairs]


def contrast(a: Column, row_a: int, b: Column, row_b: int, key: str | None = None) -> str:
    """The values of two rows that differ, in words. For mappings, the values under `key`."""
    x, y = (column.read(row, row + 1)[0] for column, row in ((a, int(row_a)), (b, int(row_b))))
    if key is not None:
        x, y = x.get(key), y.get(key)
    if isinstance(x, list) and isinstance(y, list):
        if len(x) != len(y):
            return f"a list of {len(x)} in A, of {len(y)} in B"
        item = next(i for i, (p, q) in enumerate(zip(x, y, strict=True)) if p != q and (p == p or q == q))
        return f"item {item} is {x[item]} in A, {y[item]} in B"
    lacking = "absent" if key else "unknown"
    x, y = (lacking if value is None else shortened(repr(value), 40) for value in (x, y))
    return f"{x} in A, {y} in B"
