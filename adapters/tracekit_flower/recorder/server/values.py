"""What clients and strategies send, cut down to what a valid trace can hold."""

import math
import re
from collections.abc import Collection, Mapping
from itertools import islice
from numbers import Real
from typing import Any

import numpy as np

Metrics = dict[str, float | list[float]]
Setting = bool | int | float | str

MAX_TEXT = 1_000
MAX_METRICS = 1_000
MAX_METRIC_VALUES = 10_000
# Sums over a fleet still fit in 64 bits.
MAX_COUNT = 2**40
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


def text(value: str) -> str:
    """`value` with what HDF5 cannot store replaced, and cut to the format's limit."""
    return _UNSTORABLE.sub("\ufffd", value[:MAX_TEXT])


def name(value: Any) -> str | None:
    """A string that is not empty."""
    return text(value) if isinstance(value, str) and value else None


def number(value: Any) -> float | None:
    """Any real number as a float. NumPy's and PyTorch's scalars count, since legacy strategies return them."""
    if type(value) is float:
        return value
    try:
        if isinstance(value, int | Real):
            return float(value)
        return number(value.item()) if getattr(value, "shape", None) == () else None
    except OverflowError:
        return None


def amount(value: Any) -> float | None:
    """A finite number that is not negative."""
    found = number(value)
    return found if found is not None and 0 <= found < math.inf else None


def count(value: Any) -> int | None:
    """A whole number that is not negative."""
    found = amount(value)
    return int(found) if found is not None and found <= MAX_COUNT and found.is_integer() else None


def metrics(given: Mapping[Any, Any]) -> Metrics:
    """The numbers and lists of numbers in `given`. Text is never kept, since it can hold anything."""
    kept: Metrics = {}
    room = MAX_METRIC_VALUES
    for key, value in islice(given.items(), MAX_METRICS):
        if not isinstance(key, str) or not key:
            continue
        scalar = number(value)
        if scalar is not None:
            kept[text(key)] = scalar
        elif isinstance(value, list | tuple | np.ndarray) and getattr(value, "ndim", 1) == 1 and len(value) <= room:
            items = [item for item in map(number, value) if item is not None]
            if len(items) == len(value):
                kept[text(key)] = items
                room -= len(items)
    return kept


def setting(value: Any) -> Setting | None:
    """A flag, a string or a number that a trace can hold."""
    if isinstance(value, str):
        return text(value)
    if isinstance(value, int):
        return value if -(2**63) <= value < 2**63 else None
    return value if isinstance(value, float) and math.isfinite(value) else None


def settings(config: Mapping[str, Any], keep: Collection[str]) -> dict[str, Setting | None]:
    """A run configuration with its strings withheld unless they are in `keep`: they hold paths and tokens."""
    return {
        text(key): None if isinstance(value, str) and key not in keep else setting(value)
        for key, value in config.items()
    }
