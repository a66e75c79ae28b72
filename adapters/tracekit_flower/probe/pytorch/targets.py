"""Which part of a batch, if any, holds class labels. In doubt there are none: a wrong guess would leak samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ..labels import named_counts

_NAMES = {"label", "labels", "target", "targets", "y", "class", "classes"}
_HINT = "name their key or position with the label key option"


class NoLabelsError(Exception):
    """Says why there are no label counts."""


def label_counts(
    columns: Mapping[str, Sequence[Any]], keys: Sequence[str], label_key: str | None, loss: Mapping[str, Any]
) -> dict[str, int]:
    """`columns` are the parts with one value a sample, and `keys` the names of all parts."""
    if label_key is not None:
        if label_key not in columns:
            raise NoLabelsError(f"none of the batches' parts {list(keys)} is {label_key!r} and has one value a sample")
        try:
            return named_counts(Counter(columns[label_key]))
        except (ValueError, TypeError) as error:
            raise NoLabelsError(f"the part {label_key!r} {error}") from None
    kind = loss.get("kind")
    if kind == "regression":
        raise NoLabelsError(f"the loss is a regression loss; if the targets are classes, {_HINT}")
    usual = [key for key in keys if key.rpartition(".")[2].lower() in _NAMES]
    if not usual and kind != "many" and {key.partition(".")[0] for key in keys} == {"0", "1"} and "1" in keys:
        usual = ["1"]
    # Away from the usual places a column may as well hold lengths, ids or a feature, so the loss must vouch for it.
    candidates = usual or [key for key in keys if kind == "classes" and key.partition(".")[0] != "0"]
    found = {
        key: counts
        for key in candidates
        if key in columns and (counts := _class_counts(columns[key], loss, bool(usual))) is not None
    }
    if len(found) == 1:
        return found.popitem()[1]
    if found:
        raise NoLabelsError(f"the labels could be any of {list(found)}; {_HINT}")
    raise NoLabelsError(f"no part of the batches {list(keys)} is clearly one class a sample; if one is, {_HINT}")


def _class_counts(values: Sequence[Any], loss: Mapping[str, Any], usual: bool) -> dict[str, int] | None:
    tally = Counter(values)
    try:
        counts = named_counts(tally)
    except (ValueError, TypeError):
        return None
    width = loss.get("width")
    repeating = len(tally) <= len(values) / 2
    if any(isinstance(value, str | bytes) for value in tally):
        # Texts and file names are strings too.
        fits = usual and repeating and len(tally) <= (width or 0)
    elif counts.keys() <= {"0", "1"} or counts.keys() <= {"-1", "1"}:
        fits = True
    elif width:
        # The app may shift or map its labels before the loss, but only a usual place earns that trust.
        mapped = usual and repeating and len(tally) <= width and loss["kind"] == "classes"
        fits = max(tally) < width or mapped
    else:
        fits = False  # Ages, ratings and counts are whole numbers too.
    return counts if fits else None
