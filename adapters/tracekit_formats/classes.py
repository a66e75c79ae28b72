"""Whether the targets of samples are classes, or are measurements, lists of labels or identifiers."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise

from tracekit_formats.names import are_serial
from tracekit_formats.numbers import is_number, parse

_NO_LABEL = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "missing"})
_DASHES = frozenset({"-", "–", "—", "."})
UNSURE = frozenset({"none", "unknown"})
_MONEY = re.compile(r"[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b")
_FEW = 20


def missing_labels(labels: Collection[str]) -> set[str]:
    """Those that stand for no label. Among words `None` may be a grade, and beside `+` a dash is a test's result.

    >>> missing_labels(["mild", "None", "NA"]), missing_labels(["1", "None"])
    ({'NA'}, {'None'})
    """
    missing = {label for label in labels if label.lower() in _NO_LABEL}
    if not any(label.startswith("+") for label in labels):
        missing |= _DASHES.intersection(labels)
    unsure = {label for label in labels if label.lower() in UNSURE}
    if unsure and all(map(is_number, set(labels) - missing - unsure)):
        return missing | unsure
    return missing


def instead_of_classes(counts: Mapping[str, int]) -> str | None:
    """What targets with these numbers of samples are, if they are not classes.

    >>> instead_of_classes({"0": 2, "1": 1}), instead_of_classes({"250000": 1, "310000": 1})
    (None, 'measurements')
    """
    samples = sum(counts.values())
    if any(_is_list(label, counts) for label in counts):
        return "lists of labels"
    if len(counts) >= _FEW and len(counts) > 0.9 * samples:
        return "values that hardly ever repeat"
    values = [value for label in counts if (value := _value(label)) is not None]
    if 2 * len(values) <= len(counts):
        return "identifiers" if len(counts) == samples and are_serial(counts) else None
    if any(value % 1 for value in values) or any(map(_MONEY.search, counts)):
        return "measurements"
    return None if len(values) == 1 or _number_classes(sorted(values), samples) else "measurements"


def _number_classes(values: Sequence[float], samples: int) -> bool:
    """Classes are numbered from about 0, or else they are a few codes that come up again and again."""
    step, times = Counter(high - low for low, high in pairwise(values)).most_common(1)[0]
    is_run = times > 2 and 2 * times >= len(values)
    if is_run and (step > 2 or (values[0] > 3 and len(values) > 5)):
        return False
    if -1 <= values[0] < 10 and values[-1] < max(100, 10 * len(values)):
        return True
    # More than a few small numbers could be ages.
    return 2 * len(values) <= samples and len(values) <= (_FEW if values[-1] > 120 and not is_run else 3)


def _value(label: str) -> float | None:
    text = _MONEY.sub("", label).strip()
    value = parse(text, ".")
    return parse(text, ",") if value is None else value


def _is_list(label: str, labels: Collection[str]) -> bool:
    parts = [part for part in re.split(r"[\s|;,+/&]+", label.strip("[]{}()")) if part]
    if len(parts) < 2 or is_number(label):
        return False
    if re.search(r"[|;]|^[\[{(].*[\]})]$", label):
        return True
    # A name such as `sea lion` or `carcinoma, basal` is one label, unless its parts are labels too.
    if re.search(r",\S", label) or any(part.strip() in labels for part in label.split(",") if part != label):
        return True
    return all(part in labels for part in parts)
