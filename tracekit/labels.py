"""Labels as users hold them, turned into names and counts. It needs only numpy, since bundles carry a copy."""

import math
import numbers
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

MAX_LABELS = 10_000
MAX_NAME = 200
_WHOLE_FLOAT = re.compile(r"(-?(?:0|[1-9][0-9]*))\.0+")


def plain(value: Any) -> Any:
    """Tensors, arrays, series and numpy's scalars as Python's lists and scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def whole(value: Any, least: int) -> int:
    number = plain(value)
    if type(number) not in (int, float) or not least <= number < 2**63 or number % 1:
        raise ValueError(f"must be a whole number, {least} or more")
    return int(number)


def label_name(label: Any) -> str:
    """The name under which a trace holds a label, whether it comes from a client, a data set or a table.

    >>> [label_name(label) for label in (1, 1.0, True, "1.0", b"cat", "007", 1.5)]
    ['1', '1', '1', '1', 'cat', '007', '1.5']
    """
    if not isinstance(label, np.floating):  # As a Python float, a float32 of 0.1 would gain digits.
        label = plain(label)
    if isinstance(label, bytes):
        label = label.decode(errors="replace")
    if isinstance(label, str):
        match = _WHOLE_FLOAT.fullmatch(label)
        return match[1] if match else label
    if not isinstance(label, numbers.Real) or not math.isfinite(label):
        raise ValueError("has missing values, or values that are neither numbers nor strings")
    return str(label if label % 1 else math.floor(label))


def class_name(label: Any) -> str:
    """`label_name` for a label that a client may send. Measurements and long texts raise ValueError."""
    name = label_name(label)
    if isinstance(plain(label), str | bytes):
        if len(name) > MAX_NAME:
            raise ValueError(f"has a label of more than {MAX_NAME} characters")
    elif plain(label) % 1:
        raise ValueError("has fractions, which are regression targets and not classes")
    return name


def named_counts(counts: Any) -> dict[str, int]:
    """Counts by label name, from a mapping, a pandas series, or a sequence by class number."""
    pairs = counts.items() if hasattr(counts, "items") else enumerate(plain(counts))
    named: dict[str, int] = {}
    for label, count in pairs:
        if count := whole(count, 0):
            name = class_name(label)
            named[name] = named.get(name, 0) + count
            if len(named) > MAX_LABELS:
                raise ValueError(f"has more than {MAX_LABELS:,} different labels")
    # The order of first appearance would tell the first samples' labels.
    return dict(sorted(named.items(), key=lambda pair: (len(pair[0]), pair[0])))


def count_labels(labels: Any) -> dict[str, int]:
    """Counts by label name, from one label a sample: a flat sequence, a column, or one-hot rows."""
    if isinstance(labels, Mapping):
        return named_counts(labels)
    if hasattr(labels, "detach"):
        labels = labels.tolist()  # numpy cannot read a tensor that is on a GPU.
    elif isinstance(labels, list | tuple):
        labels = [plain(label) for label in labels]
    array = np.asarray(labels, dtype=object if isinstance(labels, list) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and ((array == 0) | (array == 1)).all() and (array.sum(axis=1) == 1).all():
        array = array.argmax(axis=1)
    if array.ndim != 1:
        raise ValueError("must hold one label a sample")
    return named_counts(Counter(array.tolist()))
