"""Which part of a batch, if any, holds class labels: the one that was seen to be a classification loss's target.

In doubt there are none, since any other column may hold ids, ages or a diagnosis.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import chain
from math import ceil
from typing import Any

from ..labels import named_counts
from .batches import values_of
from .loops import Batch, Pass, Target
from .samples import Samples, used

USUAL_NAMES = {"label", "labels", "target", "targets", "y", "class", "classes"}
HINT = "name their key or position with the label key option"
_LOSSES = 8
"""How many of a batch's losses are looked at."""
_REPEATS = 5
"""Any column of different values maps one to one to any other, so only values that come again are evidence."""

Pairs = list[tuple[list[Any], list[Any]]]
"""For each batch, a column's values and a loss's targets."""


class NoLabelsError(Exception):
    """Says why there are no label counts."""


class Match(IntEnum):
    """How a column compares with a loss's targets, from the worst to the best."""

    UNSEEN = 0
    DIFFERENT = 1
    REORDERED = 2
    MAPPED = 3
    EQUAL = 4


def named_label_counts(columns: Mapping[str, Sequence[Any]], keys: Sequence[str], key: str) -> dict[str, int]:
    """The counts of the part `key`. `columns` are the parts with one value a sample, and `keys` the names of all."""
    if key not in columns:
        raise NoLabelsError(f"none of the batches' parts {list(keys)} is {key!r} and has one value a sample")
    try:
        return named_counts(Counter(columns[key]))
    except (ValueError, TypeError) as error:
        raise NoLabelsError(f"the part {key!r} {error}") from None


def seen_label_counts(
    passes: Sequence[Pass], samples: Samples, known: Mapping[str, Any] | None
) -> tuple[dict[str, int], dict[str, Any]]:
    """The counts of the column that the losses read, and how to know it again in an evaluation without a loss.

    `known` is the latter from the client's training. It applies only where no loss was seen to read something else.
    """
    passes = [one for one in passes if not one.redundant]
    keys = list(passes[0].keys)
    seen = [pair for one in passes for pair in _with_targets(one)]
    width = max((target[1] or 0 for _, targets in seen[:2] for target in targets), default=0)
    matches = {key: _best_match(key, seen) for key in samples.columns}
    found = {}
    for key, (match, pairs) in matches.items():
        if match > Match.DIFFERENT:
            with suppress(NoLabelsError):
                counts = named_label_counts(samples.columns, keys, key)
                if not _may_be_chance(key, counts, match, pairs, passes[0], width):
                    found[key] = counts
    if not found:
        if known and known["key"] in matches and matches[known["key"]][0] != Match.DIFFERENT:
            again = {key: fit for key, values in samples.columns.items() if (fit := _known_again(values, known))}
            # In a tuple of another length, a position may have another meaning.
            moved = known["key"].isdecimal() and known["parts"] != keys and len(again) > 1
            if known["key"] in again and not moved:
                return again[known["key"]], {}
        raise NoLabelsError(
            f"no part of the batches {keys} was seen to be the target of a classification loss; "
            f"if one holds the labels, {HINT}"
        )
    match = max(matches[key][0] for key in found)
    best = [key for key in found if matches[key][0] == match]
    best = [key for key in best if key.rpartition(".")[2].lower() in USUAL_NAMES] or best
    if any(found[key] != found[best[0]] for key in best):
        raise NoLabelsError(f"the labels could be any of {best}; {HINT}")
    best = [key for key in best if passes[0].handed.get(key)] or best
    key, counts = best[0], found[best[0]]
    # These counts are the targets' own even if the column only happens to agree. Those of other samples would not be.
    if len(best) > 1 or match == Match.REORDERED or (_is_flat(counts) and not passes[0].handed.get(key)):
        return counts, {}
    return counts, {"parts": keys, "key": key, "width": width, "labels": list(counts), "mapped": match == Match.MAPPED}


def _with_targets(one: Pass) -> list[tuple[Batch, list[Target]]]:
    """The batches that were used, each with the targets of its losses."""
    batches = [batch for batch in one.batches if batch.size]
    targets = [batch.targets for batch in batches]
    if targets and not targets[0]:  # A loop that fetches ahead computes each loss after a later batch has come.
        late = list(chain.from_iterable(targets))
        each = ceil(len(late) / len(batches))
        targets = [late[number * each : (number + 1) * each] for number in range(len(batches))]
    return list(zip(batches, targets, strict=True))[: len(used(one))]


def _best_match(key: str, seen: Sequence[tuple[Batch, list[Target]]]) -> tuple[Match, Pairs]:
    columns = [(values_of(batch.columns[key]), targets) for batch, targets in seen if key in batch.columns]
    best: tuple[Match, Pairs] = Match.UNSEEN, []
    for pairs in _pairings(columns):
        # A loop may leave out some batches, but one batch of several proves nothing.
        if len(pairs) >= max(min(len(columns), 2), len(columns) / 2) and (match := _compare(pairs)) > best[0]:
            best = match, pairs
            if match == Match.EQUAL:
                break
    return best


def _pairings(columns: Sequence[tuple[list[Any], list[Target]]]) -> Iterator[Pairs]:
    """Each way in which a loss could read a column. It must be the same way in every batch."""
    losses = max((len(targets) for _, targets in columns), default=0)
    for loss in range(min(losses, _LOSSES)):
        pairs = [(values, values_of(targets[loss][0])) for values, targets in columns if loss < len(targets)]
        alike = [pair for pair in pairs if len(pair[0]) == len(pair[1])]
        yield alike
        if len(alike) < len(pairs):
            # Beside a second view of each sample, or samples from elsewhere.
            longer = [pair for pair in pairs if len(pair[0]) <= len(pair[1])]
            yield [(values, read[: len(values)]) for values, read in longer]
            yield [(values, read[-len(values) :]) for values, read in longer]
            yield [(values, read[::2]) for values, read in longer if len(read) == 2 * len(values)]
            # Without the samples that a negative number marks as unlabelled.
            labelled = [([value for value in values if not _is_negative(value)], read) for values, read in pairs]
            yield [pair for pair in labelled if pair[0] and len(pair[0]) == len(pair[1])]
    if losses > 1:  # A piece of the batch at a time.
        joined = [(values, [one for read, _ in targets for one in values_of(read)]) for values, targets in columns]
        yield [pair for pair in joined if len(pair[0]) == len(pair[1])]


def _is_negative(value: Any) -> bool:
    return isinstance(value, int | float) and value < 0


def _compare(pairs: Pairs) -> Match:
    if all(values == read for values, read in pairs):
        return Match.EQUAL
    with suppress(TypeError):  # A column may hold anything.
        if _is_one_to_one(pairs):
            return Match.MAPPED
        if len(pairs) > 1 and all(Counter(values) == Counter(read) for values, read in pairs):
            return Match.REORDERED
    return Match.DIFFERENT


def _is_one_to_one(pairs: Pairs) -> bool:
    links: set[tuple[Any, Any]] = set()
    forward, backward = set(), set()
    for values, read in pairs:
        links.update(zip(values, read, strict=True))
        forward.update(values)
        backward.update(read)
        if not len(links) == len(forward) == len(backward):
            return False
    return True


def _is_flat(counts: Mapping[str, int]) -> bool:
    return counts.keys() in ({"0"}, {"1"})


def _may_be_chance(key: str, counts: Mapping[str, int], match: Match, pairs: Pairs, first: Pass, width: int) -> bool:
    """Whether a column that is not the target could well agree with it as this one does."""
    if match == Match.MAPPED and len(counts) > (width or len(counts)):
        return True
    if first.handed.get(key):
        return False
    repeats = sum(counts.values()) - len(counts)
    # A contrastive loss numbers the samples of its batch, as a column of indices does.
    numbered = all(read == list(range(len(read))) for _, read in pairs)
    if match == Match.MAPPED:
        # A batch that has the classes as one-hot rows needs no other column for them.
        return numbered or len(counts) < 2 or repeats < _REPEATS or width in first.one_hot_widths
    bypassed = key in first.handed
    if _is_flat(counts):
        # Adversarial and contrastive losses make up targets of all zeros or all ones, which a flag may be too.
        made = {one for batch in first.batches[:3] for read, _ in batch.targets for one in values_of(read)}
        return bypassed or len(made) > 1
    return numbered and (bypassed or not repeats)


def _known_again(values: Sequence[Any], known: Mapping[str, Any]) -> dict[str, int] | None:
    """The counts of the column that training read, unless these batches seem to hold something else in its place."""
    try:
        counts = named_counts(Counter(values))
    except (ValueError, TypeError):
        return None
    new = counts.keys() - set(known["labels"])
    if len(values) > 2 and len(counts) == len(values) and (new or list(values) == sorted(values)):
        return None  # Ids or indices
    if known["mapped"]:
        fits = len(new) < len(counts) and len(new) + len(known["labels"]) <= known["width"]
    else:
        fits = all(label.isdecimal() and int(label) < known["width"] for label in new)
    return counts if fits or not new else None
