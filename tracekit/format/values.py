"""Rules for a single column, which follow from its shape."""

from collections.abc import Iterator

import numpy as np

from tracekit.format import limits
from tracekit.format.columns import Ints, Maps, Mask, Numbers, Text
from tracekit.format.findings import Finding
from tracekit.format.places import Place


def minimum(place: Place) -> Iterator[Finding]:
    column, least = place.column, place.shape and place.shape.minimum
    if isinstance(column, Numbers) and least is not None:
        wrong = (column.values < least) & column.mask
        yield from place.findings("minimum", wrong, lambda row: f"is {place.value(row)}, but cannot be below {least}")


def finite(place: Place) -> Iterator[Finding]:
    column = place.column
    if isinstance(column, Numbers) and place.shape and place.shape.finite:
        wrong = ~np.isfinite(column.values) & column.mask
        yield from place.findings("finite", wrong, lambda row: f"is {place.value(row)}, but must be a finite number")


def allowed(place: Place) -> Iterator[Finding]:
    column, names = place.column, place.shape and place.shape.allowed
    if isinstance(column, Text) and names:
        wrong, listed = (column.positions_in(names) < 0) & column.mask, ", ".join(names)
        yield from place.findings("allowed", wrong, lambda row: f"is {place.value(row)}, but must be one of {listed}")


def text(place: Place) -> Iterator[Finding]:
    column = place.column
    if not isinstance(column, Text):
        return
    # One pass over all the names clears nearly every column, with no call for each name.
    joined = "".join(column.names)
    if not _bad_character(joined) and max(map(len, column.names)) * 4 <= limits.TEXT_BYTES:
        return
    faults = [text_fault(name) for name in column.names]
    wrong = np.array(faults, bool)[column.codes] & column.mask
    yield from place.findings("text", wrong, lambda row: f"is {place.value(row)}, which {faults[column.codes[row]]}")


def text_fault(string: str) -> str | None:
    """Why a trace cannot hold `string`, if it cannot."""
    if fault := _bad_character(string):
        return fault
    return f"is longer than {limits.TEXT_BYTES:,} bytes" if len(string.encode()) > limits.TEXT_BYTES else None


def _bad_character(string: str) -> str | None:
    try:
        string.encode()
    except UnicodeEncodeError:
        return "is not valid Unicode"
    return "has a NUL character" if "\0" in string else None


def unique_keys(place: Place) -> Iterator[Finding]:
    column = place.column
    if isinstance(column, Maps) and len(column.keys) > 1:
        pairs = column.owners * len(column.keys.names)
        pairs += column.keys.codes
        yield from place["keys"].findings("unique-keys", repeats(pairs), lambda _: "is given more than once")


def repeats(numbers: Ints) -> Mask:
    """Which numbers equal an earlier one."""
    repeated = np.zeros(len(numbers), bool)
    if (numbers[1:] <= numbers[:-1]).any():
        rising = np.sort(numbers)
        if (equal := rising[1:] == rising[:-1]).any():
            repeated[np.argsort(numbers, kind="stable")[1:][equal]] = True
    return repeated


RULES = (minimum, finite, allowed, text, unique_keys)
