"""How a column of the batches compares with the targets of their losses."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import IntEnum
from itertools import chain
from math import ceil
from typing import Any

from tracekit_flower.recorder.client.pytorch.batches import values_of
from tracekit_flower.recorder.client.pytorch.loops import Batch, Pass, Target
from tracekit_flower.recorder.client.pytorch.samples import used

_LOSSES = 8
"""How many of a batch's losses are looked at."""

Seen = Sequence[tuple[Batch, list[Target]]]
"""Batches, each with the targets of its losses."""
Pairs = list[tuple[list[Any], list[Any]]]
"""For each batch, a column's values and a loss's targets."""


class Match(IntEnum):
    """How a column compares with a loss's targets, from the worst to the best."""

    UNSEEN = 0
    DIFFERENT = 1
    REORDERED = 2
    MAPPED = 3
    EQUAL = 4


def with_targets(one: Pass) -> Seen:
    batches = [batch for batch in one.batches if batch.size]
    targets = [batch.targets for batch in batches]
    if targets and not targets[0]:  # A loop that fetches ahead computes each loss after a later batch has come.
        late = list(chain.from_iterable(targets))
        each = ceil(len(late) / len(batches))
        targets = [late[number * each : (number + 1) * each] for number in range(len(batches))]
    return list(zip(batches, targets, strict=True))[: len(used(one))]


def _columns(key: str, seen: Seen) -> list[tuple[list[Any], list[Target]]]:
    return [(values_of(batch.columns[key]), targets) for batch, targets in seen if key in batch.columns]


def _pairs(columns: Sequence[tuple[list[Any], list[Target]]], loss: int) -> Pairs:
    return [(values, values_of(targets[loss][0])) for values, targets in columns if loss < len(targets)]


def best_match(key: str, seen: Seen) -> tuple[Match, Pairs]:
    columns = _columns(key, seen)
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
        pairs = _pairs(columns, loss)
        alike = [pair for pair in pairs if len(pair[0]) == len(pair[1])]
        yield alike
        if alike and isinstance(alike[0][1][0], float) and any(0 < one < 1 for _, read in alike for one in read):
            # Two classes, smoothed or mixed.
            yield [(values, [float(one > 0.5) for one in read]) for values, read in alike]
        if len(alike) < len(pairs):
            # Beside a second view of each sample, or samples from elsewhere.
            longer = [pair for pair in pairs if len(pair[0]) <= len(pair[1])]
            yield [(values, read[: len(values)]) for values, read in longer]
            yield [(values, read[-len(values) :]) for values, read in longer]
            yield [(values, read[::2]) for values, read in longer if len(read) == 2 * len(values)]
            # Without the samples that a negative number marks as unlabelled.
            labelled = [([value for value in values if not is_negative(value)], read) for values, read in pairs]
            yield [pair for pair in labelled if pair[0] and len(pair[0]) == len(pair[1])]
    if losses > 1:  # A piece of the batch at a time.
        joined = [(values, [one for read, _ in targets for one in values_of(read)]) for values, targets in columns]
        yield [pair for pair in joined if len(pair[0]) == len(pair[1])]


def is_negative(value: Any) -> bool:
    return isinstance(value, int | float) and value < 0


def _compare(pairs: Pairs) -> Match:
    if all(values == read for values, read in pairs):
        return Match.EQUAL
    with suppress(TypeError):  # A column may hold anything.
        if is_one_to_one(pairs):
            return Match.MAPPED
        if len(pairs) > 1 and all(Counter(values) == Counter(read) for values, read in pairs):
            return Match.REORDERED
    return Match.DIFFERENT


def is_one_to_one(pairs: Pairs) -> bool:
    links: set[tuple[Any, Any]] = set()
    forward, backward = set(), set()
    for values, read in pairs:
        links.update(zip(values, read, strict=True))
        forward.update(values)
        backward.update(read)
        if not len(links) == len(forward) == len(backward):
            return False
    return True


def has_other_target(key: str, seen: Seen) -> bool:
    """Whether some loss reads classes that neither follow from the column nor are made up by the loop."""
    columns = _columns(key, seen)
    for loss in range(min(max(len(targets) for _, targets in columns), _LOSSES)):
        pairs = [pair for pair in _pairs(columns, loss) if len(pair[0]) == len(pair[1])]
        values = Counter(chain.from_iterable(values for values, _ in pairs))
        read = Counter(chain.from_iterable(read for _, read in pairs))
        follows = len({link for pair in pairs for link in zip(*pair, strict=True)}) == len(values)
        reordered = sorted(values.values()) == sorted(read.values())
        if not (follows or reordered or is_numbering(pairs) or any(one % 1 for one in read)):
            return True
    return False


def is_numbering(pairs: Pairs) -> bool:
    """A contrastive loss numbers the samples of its batch, as a column of indices does."""
    return all(read == list(range(len(read))) for _, read in pairs)
