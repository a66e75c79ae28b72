"""The rules for what a profile's values say about each other, and what each origin excuses.

The validator applies them to whole columns and the recorder to one profile, so each is an expression that works on
Python scalars and on numpy arrays alike.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

DATA_FIELDS = {
    "train": ("volume", "label_counts", "distinct_labels"),
    "evaluate": ("eval_volume", "eval_label_counts"),
}
"""By phase, the fields that describe one set of data: its volume, its label counts, and then any others."""
VOLUME_OF = {counts: volume for volume, counts, *_ in DATA_FIELDS.values()}
"""For each field of label counts, the field that they add up to."""

MAY_BE_HIGH = ("noised", "unverified")
MAY_BE_LOW = (*MAY_BE_HIGH, "partial", "suppressed")


class Bound(NamedTuple):
    """A number, and how it relates to the true one. Both flags are false where it is unknown."""

    value: Any
    at_most_true: Any
    at_least_true: Any


def consistent(profile: Mapping[str, Any], counts_field: str) -> bool:
    """Whether a profile keeps the rules for one set of data, named by its field of label counts.

    `profile` has `Profile`'s fields, `origins` among them. One that is missing or `None` is unknown.

    >>> consistent({"volume": 3, "label_counts": {"cat": 2}}, "label_counts")
    False
    >>> consistent({"volume": 3, "label_counts": {"cat": 2}, "origins": {"label_counts": "partial"}}, "label_counts")
    True
    """
    origins = profile.get("origins") or {}

    def bound(field: str, value: int | None) -> Bound:
        known, origin = profile.get(field) is not None, origins.get(field)
        return Bound(value or 0, known and origin not in MAY_BE_HIGH, known and origin not in MAY_BE_LOW)

    counts = (profile.get(counts_field) or {}).values()
    volume = bound(VOLUME_OF[counts_field], profile.get(VOLUME_OF[counts_field]))
    if contradict(bound(counts_field, sum(counts)), volume):
        return False
    if origins.get(counts_field) == "suppressed":
        least = profile.get("min_count") or 0
        if any(too_few(count, least) for count in counts):
            return False
    if counts_field != "label_counts":
        return True
    distinct = bound("distinct_labels", profile.get("distinct_labels"))
    held = bound(counts_field, sum(count > 0 for count in counts))
    return not (contradict(distinct, held) or exceeds(distinct, volume))


def contradict(first: Bound, second: Bound) -> Any:
    """Whether two accounts of one number differ in a way that their origins do not explain."""
    return exceeds(first, second) | exceeds(second, first)


def exceeds(first: Bound, second: Bound) -> Any:
    """Whether the true value of `first` must be above that of `second`."""
    return (first.value > second.value) & first.at_most_true & second.at_least_true


def too_few(count: Any, min_count: Any) -> Any:
    """Whether suppression should have left out a label with `count` samples."""
    return (count > 0) & (count < min_count)
