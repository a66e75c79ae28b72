"""Which column of the batches, if any, holds class labels: the one that was seen to be a classification loss's target.

In doubt there is none, since any other column may hold ids, ages or a diagnosis. docs/inference.md states the rules.
"""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import chain
from typing import Any, TypedDict

from tracekit.labels import class_name, named_counts
from tracekit_flower.recorder.client.pytorch.batches import values_of
from tracekit_flower.recorder.client.pytorch.loop import Batch, Pass, Samples, Target

USUAL_NAMES = {"label", "labels", "target", "targets", "y", "class", "classes"}
HINT = "name their key or position with the label key option"
_MIN_REPEATS = 5  # Any column of different values maps one to one to any other, so only repeats are evidence.
_MAX_LOSSES = 8  # How many of a batch's losses are looked at.
_FEW_CLASSES, _MANY_CLASSES = 10, 1000
_IGNORE_INDEX = "-100"
_WORDS = re.compile(r"[^\d@]*")

Counts = dict[str, int]
BatchTargets = Sequence[tuple[Batch, list[Target]]]
ColumnTargets = Sequence[tuple[list[Any], list[Target]]]
Pairing = list[tuple[list[Any], list[Any]]]
"""For each batch, a column's values and what one loss read."""


class NoLabelsError(Exception):
    """Says why there are no label counts."""


class SeveralTargetsError(NoLabelsError):
    """There are several targets, and nothing settles which is the label."""


class Match(IntEnum):
    """How a column compares with a loss's targets, from the worst to the best."""

    UNSEEN = 0
    DIFFERENT = 1
    REORDERED = 2
    MAPPED = 3
    EQUAL = 4


@dataclass
class TargetColumn:
    """A column that was seen to be a target."""

    keys: list[str]  # Its key, and those of other columns that agree with it.
    values: Counts  # These stay on the node.
    labels: dict[str, str | None]  # By value. None for a value that marks a sample as unlabelled.
    width: int  # The loss's number of classes, or 0.
    match: Match
    renamed: bool  # Whether the labels are the targets' class numbers, since the values may be ids or ages.
    certain: bool  # False if it may only happen to agree with the targets. Its counts are theirs all the same.

    def counts(self) -> Counts:
        return _by_label(self.values, self.labels)


class TrainingLabels(TypedDict, total=False):
    """What a client's training showed about its labels. It is kept as JSON, for the evaluations that follow."""

    several_targets: bool
    column: dict[str, Any]  # The fields of a TargetColumn.
    keys: list[str]  # Of all the parts of a batch.
    dataset: str | None  # See `_kind_of`.


def in_training(samples: Samples, training: TrainingLabels) -> tuple[str, Counts]:
    """The key and the counts of the column that the losses read. It fills in `training`."""
    first = samples.passes[0]
    try:
        column = _target_column(samples)
    except SeveralTargetsError:
        training["several_targets"] = True
        raise
    if column is None:
        raise _none_seen(first)
    training.update({"column": vars(column), "keys": list(first.keys), "dataset": _kind_of(first.source.dataset)})
    return column.keys[0], column.counts()


def in_evaluation(samples: Samples, training: TrainingLabels) -> tuple[str, Counts]:
    """The key and the counts of the column that the evaluation's loss reads, or else of the one that training's did."""
    if training.get("several_targets"):
        raise NoLabelsError(f"training has several targets; if one holds the labels, {HINT}")
    if "column" not in training:
        return _by_loss_alone(samples)
    trained, keys = TargetColumn(**training["column"]), list(samples.passes[0].keys)
    # A key keeps its meaning, and so does a position among the same parts.
    fixed = keys == training["keys"] or any(key in keys and not key.isdecimal() for key in trained.keys)
    candidates = {key: values for key, values in samples.columns.items() if key in trained.keys or not fixed}
    column = _target_column(replace(samples, columns=candidates), trained)
    if column and (column.keys[0] in trained.keys or trained.width in (0, column.width)):
        return column.keys[0], column.counts()
    return _by_training_alone(samples, trained, training)


def named_label_counts(columns: Mapping[str, Sequence[Any]], keys: Sequence[str], key: str) -> Counts:
    """The counts of the part `key`. `columns` are the parts with one value a sample, and `keys` the names of all."""
    if key not in columns:
        raise NoLabelsError(f"a batch has {described(*keys)}, but no {described(key)} with one value a sample")
    try:
        return named_counts(Counter(columns[key]))
    except (ValueError, TypeError) as error:
        raise NoLabelsError(f"{described(key)} {error}") from None


def described(*keys: str) -> str:
    return ", ".join(f"position {key}" if key.isdecimal() else f"key {key!r}" for key in keys) or "no parts"


def _none_seen(first: Pass) -> NoLabelsError:
    return NoLabelsError(
        f"a batch has {described(*first.keys)}, and none was seen to be the target of a classification loss; "
        f"if one holds the labels, {HINT}"
    )


def _has_usual_name(key: str) -> bool:
    return key.rpartition(".")[2].lower() in USUAL_NAMES


def _by_label(values: Counts, labels: Mapping[str, str | None]) -> Counts:
    return named_counts({labels[value]: count for value, count in values.items() if labels[value] is not None})


# An evaluation that has only its loss, or only the training, to go by.


def _by_loss_alone(samples: Samples) -> tuple[str, Counts]:
    first, column = samples.passes[0], _target_column(samples)
    if column is None:
        raise _none_seen(first)
    if not _has_usual_name(column.keys[0]):
        # Without a graph a hand-made loss is not seen, so the one that was may be an auxiliary head's.
        others = [key for key in first.keys if key not in column.keys]
        if rivals := [key for key in others if _has_usual_name(key) or _was_compared(key, first, mapped=False)]:
            raise NoLabelsError(f"the labels could be any of {described(*column.keys, *rivals)}; {HINT}")
    return column.keys[0], column.counts()


def _by_training_alone(samples: Samples, trained: TargetColumn, training: TrainingLabels) -> tuple[str, Counts]:
    """The column that training read, given evidence that these batches hold it in the same place."""
    first, columns, mapped = samples.passes[0], samples.columns, trained.match == Match.MAPPED
    compared = {key for key in columns if _was_compared(key, first, mapped and key in trained.keys)}
    keys = [key for key in trained.keys if key in compared] or trained.keys
    key = keys[0]
    if key not in columns or any(columns.get(other) != columns[key] for other in keys):
        raise _none_seen(first)
    if key.isdecimal() and compared.difference(keys):  # The predictions are compared with another position.
        raise _none_seen(first)
    counts = _by_trained_label(named_label_counts(columns, first.keys, key), trained)
    kind = _kind_of(first.source.dataset) if training["keys"] == list(first.keys) else None
    same_place = not key.isdecimal() or (kind is not None and kind == training["dataset"]) or counts == trained.counts()
    trusted = trained.certain and same_place and _best_match(key, _batch_targets(first))[0] != Match.DIFFERENT
    if not counts or not (key in compared or trusted):
        raise _none_seen(first)
    return key, counts


def _by_trained_label(values: Counts, trained: TargetColumn) -> Counts | None:
    """The counts under training's labels, unless values that are new to it do not fit its classes."""
    labels = {_IGNORE_INDEX: None, **trained.labels}
    new = {value: value for value in values if value not in labels}
    if trained.match == Match.MAPPED:
        has_room = len(new) < len(values) and len(new) + len(trained.labels) <= trained.width
        fit = has_room and not trained.renamed and _are_classes(new, trained.width)
    else:
        fit = all(value.isdecimal() and int(value) < trained.width for value in new)
    return _by_label(values, labels | new) if fit or not new else None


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
                if mapped and len(set(read)) > 1 and _is_one_to_one([(values[: len(read)], read)]):
                    return True
    return False


def _kind_of(dataset: Any) -> str | None:
    """What tells that two data sets have the same parts: a class of their own, or being splits of one data set."""
    whole = dataset
    while type(whole).__name__ == "Subset" and hasattr(whole, "dataset"):
        whole = whole.dataset
    name = f"{type(whole).__module__}.{type(whole).__qualname__}"
    # These packages' classes hold whatever they are given.
    if name.partition(".")[0] not in ("builtins", "numpy", "torch"):
        return name
    return None if whole is dataset else f"{name} of {len(whole)}"


# Choosing the column that the losses read.


def _target_column(samples: Samples, trained: TargetColumn | None = None) -> TargetColumn | None:
    """The one column that the losses read. `trained` is the one that the client's training read, for an evaluation."""
    batches = [pair for one in samples.passes for pair in _batch_targets(one)]
    found = {key: column for key in samples.columns if (column := _as_target(key, samples, batches, trained))}
    if not found:
        return None
    keys = [key for key in found if _has_usual_name(key)] or list(found)
    if len({tuple(sorted(found[key].values.values())) for key in keys}) > 1:
        raise SeveralTargetsError(f"the labels could be any of {described(*keys)}; {HINT}")
    # Those that are left have the same counts, as class names beside class numbers do.
    given = samples.passes[0].given_to_loss
    ranks = {key: (found[key].match, not found[key].renamed, bool(given.get(key))) for key in keys}
    keys = [key for key in keys if ranks[key] == max(ranks.values())]
    best = keys[0]
    if not _has_usual_name(best) and _has_other_target(best, found, samples.passes, batches):
        raise SeveralTargetsError(
            f"the loop has another target beside {described(best)}; if one holds the labels, {HINT}"
        )
    return replace(found[best], keys=keys, certain=found[best].certain and len(keys) == 1)


def _as_target(key: str, samples: Samples, batches: BatchTargets, trained: TargetColumn | None) -> TargetColumn | None:
    """The column `key`, if a loss read it as classes."""
    match, pairing = _best_match(key, batches)
    if match <= Match.DIFFERENT:
        return None
    first = samples.passes[0]
    width = max((classes or 0 for _, targets in batches[:2] for _, classes in targets), default=0)
    with suppress(NoLabelsError, ValueError):  # Its values, or the targets, are no classes.
        values = named_label_counts(samples.columns, first.keys, key)
        if _may_be_coincidence(key, values, match, pairing, first, width):
            return None
        if not trained and _are_indices(values, width, samples.volume or 0):
            return None
        mapped = match == Match.MAPPED
        renamed = mapped and (bool(trained and trained.renamed) or not _are_classes(values, width or len(values)))
        certain = match != Match.REORDERED and (not _is_constant_flag(values) or bool(first.given_to_loss.get(key)))
        labels = _labels_of(values, pairing, mapped, renamed, width)
        if any(label is not None for label in labels.values()):
            return TargetColumn([key], values, labels, width, match, renamed, certain)
    return None


def _may_be_coincidence(key: str, values: Counts, match: Match, pairing: Pairing, first: Pass, width: int) -> bool:
    """Whether a column that is not the target could well agree with it as this one does."""
    if match == Match.MAPPED:
        has_ignored = any(_is_ignored(target, width) for target in {one for _, read in pairing for one in read})
        if 0 < width < len(values) - int(has_ignored):
            return True
    if first.given_to_loss.get(key):
        return False
    repeats = sum(values.values()) - len(values)
    if match == Match.MAPPED:
        # A batch that has the classes as one-hot rows needs no other column for them.
        return _is_numbering(pairing) or len(values) < 2 or repeats < _MIN_REPEATS or width in first.one_hot_widths
    passed_over = key in first.given_to_loss  # The loss could have taken this very tensor, and took another.
    if _is_constant_flag(values):
        # Adversarial and contrastive losses make up targets of all zeros or all ones, which a flag may be too.
        targets = {one for batch in first.batches[:3] for read, _ in batch.targets for one in values_of(read)}
        return passed_over or len(targets) > 1
    return _is_numbering(pairing) and (passed_over or not repeats)


def _labels_of(values: Counts, pairing: Pairing, mapped: bool, renamed: bool, width: int) -> dict[str, str | None]:
    """The label under which each of a column's values is counted, if any."""
    if not mapped and all(value.isdecimal() and not _is_ignored(int(value), width) for value in values):
        return {value: value for value in values}
    links = {link for column, read in pairing for link in zip(column if mapped else read, read, strict=True)}
    targets = {class_name(value): target for value, target in links}
    labels: dict[str, str | None] = {}
    for value in values:
        if value not in targets:  # It came only in batches without a loss, or was kept from the loss.
            labels[value] = None if renamed or value.startswith("-") else value
        elif _is_ignored(targets[value], width):
            labels[value] = None
        else:
            labels[value] = str(round(targets[value])) if renamed else value
    if renamed and len({round(target) for target in targets.values()}) < len(targets):
        raise ValueError("The targets are not class numbers.")
    return labels


def _has_other_target(key: str, found: Collection[str], passes: Sequence[Pass], batches: BatchTargets) -> bool:
    """Whether the loop has a target that is not among those `found`, so that `key` may be only an auxiliary head's."""
    if any(one.other_targets.difference(found) for one in passes):
        return True
    if len(passes[0].keys) <= 2 or all(len(targets) <= 1 for _, targets in batches):
        return False
    # A client with one class has one-hot rows that look like a made-up target.
    if any(width in passes[0].one_hot_widths for _, width in batches[0][1]):
        return True
    # Does some loss read classes that neither follow from the column nor are made up by the loop?
    column = _column_targets(key, batches)
    for loss in range(_most_losses(column)):
        pairing = _equally_long(_beside_loss(column, loss))
        values = Counter(chain.from_iterable(values for values, _ in pairing))
        read = Counter(chain.from_iterable(read for _, read in pairing))
        follows = len({link for pair in pairing for link in zip(*pair, strict=True)}) == len(values)
        reordered = sorted(values.values()) == sorted(read.values())
        if not (follows or reordered or _is_numbering(pairing) or any(one % 1 for one in read)):
            return True
    return False


def _are_classes(values: Collection[str], width: int) -> bool:
    """Whether values are plainly class names or class numbers, and not ids or ages."""
    if all(value.removeprefix("-").isdecimal() for value in values):
        return all(abs(int(value)) <= max(width, _FEW_CLASSES) for value in values)
    return all(_WORDS.fullmatch(value) for value in values)


def _are_indices(values: Counts, width: int, volume: int) -> bool:
    """Whether a loss that reads these values tells samples apart, rather than classes."""
    if not all(count == 1 and value.isdecimal() for value, count in values.items()):
        return False
    numbers = [int(value) for value in values]
    consecutive = max(numbers) - min(numbers) < len(numbers)
    if max(width, *numbers) > _MANY_CLASSES:
        return True
    return len(numbers) > _FEW_CLASSES and (consecutive or 0 < width <= volume)


def _is_constant_flag(values: Counts) -> bool:
    return values.keys() in ({"0"}, {"1"})


def _is_ignored(target: Any, width: int) -> bool:
    """Whether a loss has no score for this class, which can then only be its `ignore_index`."""
    return isinstance(target, int) and (target < 0 or 0 < width <= target)  # Binary targets are floats.


# Comparing one column with the targets, batch by batch.


def _batch_targets(one: Pass) -> BatchTargets:
    """The batches that were used, each with the targets of its losses."""
    batches = [batch for batch in one.batches if batch.size]
    targets = [batch.targets for batch in batches]
    if targets and not targets[0]:  # A loop that fetches ahead computes each loss after a later batch has come.
        late = list(chain.from_iterable(targets))
        each = math.ceil(len(late) / len(batches))
        targets = [late[number * each : (number + 1) * each] for number in range(len(batches))]
    return list(zip(batches, targets, strict=True))[: len(one.used())]


def _column_targets(key: str, batches: BatchTargets) -> ColumnTargets:
    return [(values_of(batch.columns[key]), targets) for batch, targets in batches if key in batch.columns]


def _best_match(key: str, batches: BatchTargets) -> tuple[Match, Pairing]:
    column = _column_targets(key, batches)
    # A loop may leave out some batches, but one batch of several proves nothing.
    enough = max(min(len(column), 2), len(column) / 2)
    best: tuple[Match, Pairing] = Match.UNSEEN, []
    for pairing in _pairings(column):
        match = _compare(pairing) if len(pairing) >= enough else Match.UNSEEN
        if match > best[0]:
            best = match, pairing
        if match == Match.EQUAL:
            break
    return best


def _pairings(column: ColumnTargets) -> Iterator[Pairing]:
    """Each way in which a loss could read a column. It must be the same way in every batch."""
    losses = _most_losses(column)
    for loss in range(losses):
        pairs = _beside_loss(column, loss)
        alike = _equally_long(pairs)
        yield alike
        if alike and isinstance(alike[0][1][0], float) and any(0 < one < 1 for _, read in alike for one in read):
            # Two classes, smoothed or mixed.
            yield [(values, [float(one > 0.5) for one in read]) for values, read in alike]
        if len(alike) < len(pairs):
            # Beside a second view of each sample, or samples from elsewhere.
            longer = [(values, read) for values, read in pairs if len(values) <= len(read)]
            yield [(values, read[: len(values)]) for values, read in longer]
            yield [(values, read[-len(values) :]) for values, read in longer]
            yield [(values, read[::2]) for values, read in longer if len(read) == 2 * len(values)]
            # Without the samples that a negative number marks as unlabelled.
            yield _equally_long([(_without_negatives(values), read) for values, read in pairs if read])
    if losses > 1:  # A piece of the batch at a time.
        joined = [(values, [one for read, _ in targets for one in values_of(read)]) for values, targets in column]
        yield _equally_long(joined)


def _most_losses(column: ColumnTargets) -> int:
    return min(max((len(targets) for _, targets in column), default=0), _MAX_LOSSES)


def _beside_loss(column: ColumnTargets, loss: int) -> Pairing:
    """A column beside the targets of one of each batch's losses, counted from 0."""
    return [(values, values_of(targets[loss][0])) for values, targets in column if loss < len(targets)]


def _equally_long(pairing: Pairing) -> Pairing:
    return [pair for pair in pairing if len(pair[0]) == len(pair[1])]


def _without_negatives(values: list[Any]) -> list[Any]:
    return [value for value in values if not (isinstance(value, int | float) and value < 0)]


def _compare(pairing: Pairing) -> Match:
    if all(values == read for values, read in pairing):
        return Match.EQUAL
    with suppress(TypeError):  # A column may hold anything.
        if _is_one_to_one(pairing):
            return Match.MAPPED
        if len(pairing) > 1 and all(Counter(values) == Counter(read) for values, read in pairing):
            return Match.REORDERED
    return Match.DIFFERENT


def _is_one_to_one(pairing: Pairing) -> bool:
    links: set[tuple[Any, Any]] = set()
    forward, backward = set(), set()
    for values, read in pairing:
        links.update(zip(values, read, strict=True))
        forward.update(values)
        backward.update(read)
        if not len(links) == len(forward) == len(backward):
            return False
    return True


def _is_numbering(pairing: Pairing) -> bool:
    """Whether the targets number the samples of their batch, as a contrastive loss's do."""
    return all(read == list(range(len(read))) for _, read in pairing)
