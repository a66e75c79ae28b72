"""The label counts of a training, and of an evaluation in the light of what that training showed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from tracekit_flower.recorder.client.pytorch.batches import values_of
from tracekit_flower.recorder.client.pytorch.loops import Pass
from tracekit_flower.recorder.client.pytorch.matches import Match, best_match, is_one_to_one, with_targets
from tracekit_flower.recorder.client.pytorch.samples import Samples
from tracekit_flower.recorder.client.pytorch.targets import (
    HINT,
    Column,
    DisputedError,
    NoLabelsError,
    are_classes,
    described,
    has_usual_name,
    named_label_counts,
    target_column,
    under,
)

Counted = tuple[str, dict[str, int]]
"""A column's key, and its counts."""

_IGNORE_INDEX = "-100"
_CONTAINERS = ("builtins", "numpy", "torch")
"""The data sets of these packages hold whatever they are given, so their class says nothing about their parts."""


def training_labels(passes: Sequence[Pass], samples: Samples, lesson: dict[str, Any]) -> Counted:
    """The counts of the column that the losses read. What an evaluation needs to know is entered in `lesson`."""
    try:
        column = target_column(passes, samples)
    except DisputedError:
        lesson["disputed"] = True
        raise
    if column is None:
        raise _unseen(passes[0])
    key, counts = _counted(column, samples)
    lesson.update(column=vars(column), counts=counts, parts=list(passes[0].keys))
    lesson["kind"] = _kind_of(passes[0].source.dataset)
    return key, counts


def evaluation_labels(passes: Sequence[Pass], samples: Samples, lesson: Mapping[str, Any]) -> Counted:
    """The counts of the column that the evaluation's loss reads, or else of the one that training's did."""
    first = passes[0]
    if lesson.get("disputed"):
        raise NoLabelsError(f"training has several targets; if one holds the labels, {HINT}")
    if lesson.get("column") is None:
        column = target_column(passes, samples)
        if column is None:
            raise _unseen(first)
        # Without a graph a hand-made loss is not seen, so the one that was may be an auxiliary head's.
        others = [key for key in first.keys if key not in column.keys and not has_usual_name(column.keys[0])]
        if rivals := [key for key in others if has_usual_name(key) or _was_compared(key, first, False)]:
            raise NoLabelsError(f"the labels could be any of {described(*column.keys, *rivals)}; {HINT}")
        return _counted(column, samples)

    known, same_parts = Column(**lesson["column"]), lesson["parts"] == list(first.keys)
    # A key keeps its meaning, and so does a position among the same parts.
    fixed = same_parts or any(key in first.keys and not key.isdecimal() for key in known.keys)
    own = {key: values for key, values in samples.columns.items() if key in known.keys or not fixed}
    column = target_column(passes, Samples(samples.volume, samples.volume_known, own), known)
    if column and (column.keys[0] in known.keys or known.width in (0, column.width)):
        return _counted(column, samples)
    return _without_loss(first, samples, known, lesson)


def _without_loss(first: Pass, samples: Samples, known: Column, lesson: Mapping[str, Any]) -> Counted:
    """The counts of the column that training read, given evidence that these batches hold it in the same place."""
    compared = [key for key in samples.columns if _was_compared(key, first, known.mapped and key in known.keys)]
    keys = [key for key in known.keys if key in compared] or known.keys
    key = keys[0]
    if any(samples.columns.get(other) != samples.columns.get(key) for other in keys):
        raise _unseen(first)
    if key not in samples.columns or (key.isdecimal() and set(compared) - set(keys)):
        raise _unseen(first)
    counts = _known_again(named_label_counts(samples.columns, first.keys, key), known)
    kind = _kind_of(first.source.dataset) if lesson["parts"] == list(first.keys) else None
    same_place = not key.isdecimal() or (kind is not None and kind == lesson["kind"]) or counts == lesson["counts"]
    trusted = known.certain and same_place and best_match(key, with_targets(first))[0] != Match.DIFFERENT
    if not counts or not (key in compared or trusted):
        raise _unseen(first)
    return key, counts


def _counted(column: Column, samples: Samples) -> Counted:
    return column.keys[0], under(column.names, named_label_counts(samples.columns, (), column.keys[0]))


def _unseen(first: Pass) -> NoLabelsError:
    return NoLabelsError(
        f"a batch has {described(*first.keys)}, and none was seen to be the target of a classification loss; "
        f"if one holds the labels, {HINT}"
    )


def _kind_of(dataset: Any) -> str | None:
    """What tells that two data sets have the same parts: a class of their own, or being splits of one data set."""
    whole = dataset
    while type(whole).__name__ == "Subset" and hasattr(whole, "dataset"):
        whole = whole.dataset
    name = f"{type(whole).__module__}.{type(whole).__qualname__}"
    if name.partition(".")[0] not in _CONTAINERS:
        return name
    return None if whole is dataset else f"{name} of {len(whole)}"


def _was_compared(key: str, one: Pass, mapped: bool) -> bool:
    """Whether one place in the app's code compared the column with predictions, sample for sample."""
    values = list(chain.from_iterable(values_of(batch.columns.get(key, [])) for batch in one.batches))
    for pieces in one.compared.values():
        read = list(chain.from_iterable(map(values_of, pieces)))
        # A loop with a cap may fetch a batch that it does not use.
        if values and len(values) / 2 <= len(read) <= len(values):
            if read == values[: len(read)]:
                return True
            with suppress(TypeError):  # A column may hold anything.
                if mapped and len(set(read)) > 1 and is_one_to_one([(values[: len(read)], read)]):
                    return True
    return False


def _known_again(counts: Mapping[str, int], known: Column) -> dict[str, int] | None:
    """The counts of the column that training read, unless these values do not fit its classes."""
    names = {_IGNORE_INDEX: None, **known.names}
    new = counts.keys() - names.keys()
    if known.mapped:
        fits = len(new) < len(counts) and len(new) + len(known.names) <= known.width
        fits = fits and not known.renamed and are_classes(new, known.width)
    else:
        fits = all(value.isdecimal() and int(value) < known.width for value in new)
    return under({**names, **{value: value for value in new}}, counts) if fits or not new else None
