"""Which part of a batch, if any, holds class labels: the one that was seen to be a classification loss's target.

In doubt there are none, since any other column may hold ids, ages or a diagnosis.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tracekit.labels import class_name, named_counts
from tracekit_flower.recorder.client.pytorch.batches import values_of
from tracekit_flower.recorder.client.pytorch.loops import Pass
from tracekit_flower.recorder.client.pytorch.matches import (
    Match,
    Pairs,
    Seen,
    best_match,
    has_other_target,
    is_negative,
    is_numbering,
    with_targets,
)
from tracekit_flower.recorder.client.pytorch.samples import Samples

USUAL_NAMES = {"label", "labels", "target", "targets", "y", "class", "classes"}
HINT = "name their key or position with the label key option"
_REPEATS = 5
"""Any column of different values maps one to one to any other, so only values that come again are evidence."""
_FEW_CLASSES, _MANY_CLASSES = 10, 1000
_WORDS = re.compile(r"[^\d@]*")


class NoLabelsError(Exception):
    """Says why there are no label counts."""


class DisputedError(NoLabelsError):
    """There are several targets, and nothing settles which is the label."""


@dataclass
class Column:
    """A column that was seen to be a target."""

    keys: list[str]
    """Its key, and those of other columns that agree with it."""
    names: dict[str, str | None]
    """The label under which each of its values is counted. A value that marks a sample as unlabelled has none."""
    width: int
    mapped: bool
    renamed: bool
    """Whether it is counted under the targets' class numbers, since its own values may be ids or ages."""
    certain: bool
    """False if it may only happen to agree with the targets. Its counts are theirs all the same."""


def described(*keys: str) -> str:
    return ", ".join(f"position {key}" if key.isdecimal() else f"key {key!r}" for key in keys) or "no parts"


def has_usual_name(key: str) -> bool:
    return key.rpartition(".")[2].lower() in USUAL_NAMES


def named_label_counts(columns: Mapping[str, Sequence[Any]], keys: Sequence[str], key: str) -> dict[str, int]:
    """The counts of the part `key`. `columns` are the parts with one value a sample, and `keys` the names of all."""
    if key not in columns:
        raise NoLabelsError(f"a batch has {described(*keys)}, but no {described(key)} with one value a sample")
    try:
        return named_counts(Counter(columns[key]))
    except (ValueError, TypeError) as error:
        raise NoLabelsError(f"{described(key)} {error}") from None


def under(names: Mapping[str, str | None], counts: Mapping[str, int]) -> dict[str, int]:
    return named_counts({name: count for value, count in counts.items() if (name := names[value]) is not None})


def are_classes(values: Collection[str], width: int) -> bool:
    """Whether values are plainly class names or class numbers, and not ids or ages."""
    if all(value.removeprefix("-").isdecimal() for value in values):
        return all(abs(int(value)) <= max(width, _FEW_CLASSES) for value in values)
    return all(_WORDS.fullmatch(value) for value in values)


def are_indices(counts: Mapping[str, int], width: int, volume: int) -> bool:
    """Whether a loss that reads these values tells samples apart, rather than classes."""
    if not all(count == 1 and name.isdecimal() for name, count in counts.items()):
        return False
    numbers = [int(name) for name in counts]
    consecutive = max(numbers) - min(numbers) < len(numbers)
    if max(width, *numbers) > _MANY_CLASSES:
        return True
    return len(numbers) > _FEW_CLASSES and (consecutive or 0 < width <= volume)


def target_column(passes: Sequence[Pass], samples: Samples, known: Column | None = None) -> Column | None:
    """The column that the losses read. `known` is the one that the client's training read, for an evaluation."""
    passes = [one for one in passes if not one.redundant]
    first, seen = passes[0], [pair for one in passes for pair in with_targets(one)]
    width = max((target[1] or 0 for _, targets in seen[:2] for target in targets), default=0)
    found, shapes, matches = {}, {}, {}
    for key in samples.columns:
        match, pairs = best_match(key, seen)
        if match <= Match.DIFFERENT:
            continue
        with suppress(NoLabelsError, ValueError):
            counts = named_label_counts(samples.columns, first.keys, key)
            if _may_be_chance(key, counts, match, pairs, first, width):
                continue
            if not known and are_indices(counts, width, samples.volume or 0):
                continue
            mapped = match == Match.MAPPED
            renamed = mapped and (bool(known and known.renamed) or not are_classes(counts, width or len(counts)))
            certain = match != Match.REORDERED and (not _is_flat(counts) or bool(first.handed.get(key)))
            names = _names(counts, pairs, mapped, renamed, width)
            if any(name is not None for name in names.values()):
                found[key] = Column([key], names, width, mapped, renamed, certain)
                shapes[key], matches[key] = sorted(counts.values()), match
    if not found:
        return None
    best = [key for key in found if has_usual_name(key)] or list(found)
    if any(shapes[key] != shapes[best[0]] for key in best):
        raise DisputedError(f"the labels could be any of {described(*best)}; {HINT}")
    ranks = {key: (matches[key], not found[key].renamed, bool(first.handed.get(key))) for key in best}
    best = [key for key in best if ranks[key] == max(ranks.values())]
    if not has_usual_name(best[0]) and _has_rival(best[0], found, passes, seen):
        raise DisputedError(f"the loop has another target beside {described(best[0])}; if one holds the labels, {HINT}")
    column = found[best[0]]
    column.keys, column.certain = best, column.certain and len(best) == 1
    return column


def _names(counts: Mapping[str, int], pairs: Pairs, mapped: bool, renamed: bool, width: int) -> dict[str, str | None]:
    if not mapped and all(value.isdecimal() and not _is_ignored(int(value), width) for value in counts):
        return {value: value for value in counts}
    links = {link for values, read in pairs for link in zip(values if mapped else read, read, strict=True)}
    targets = {class_name(value): target for value, target in links}
    names: dict[str, str | None] = {}
    for value in counts:
        if value not in targets:  # It came only in batches without a loss, or was kept from the loss.
            names[value] = None if renamed or value.startswith("-") else value
        elif _is_ignored(targets[value], width):
            names[value] = None
        else:
            names[value] = str(round(targets[value])) if renamed else value
    if renamed and len({round(target) for target in targets.values()}) < len(targets):
        raise ValueError("The targets are not class numbers.")
    return names


def _is_ignored(target: Any, width: int) -> bool:
    """A class number for which a loss has no score can only be its `ignore_index`. Binary targets are floats."""
    return isinstance(target, int) and (is_negative(target) or 0 < width <= target)


def _has_rival(key: str, found: Collection[str], passes: Sequence[Pass], seen: Seen) -> bool:
    """Whether the column may be the target of an auxiliary or adversarial head only."""
    if any(one.rivals.difference(found) for one in passes):
        return True
    first = passes[0]
    several = len(first.keys) > 2 and any(len(targets) > 1 for _, targets in seen)
    if not several:
        return False
    # A client with one class has one-hot rows that look like a made-up target.
    return any(width in first.one_hot_widths for _, width in seen[0][1]) or has_other_target(key, seen)


def _is_flat(counts: Mapping[str, int]) -> bool:
    return counts.keys() in ({"0"}, {"1"})


def _may_be_chance(key: str, counts: Mapping[str, int], match: Match, pairs: Pairs, first: Pass, width: int) -> bool:
    """Whether a column that is not the target could well agree with it as this one does."""
    if match == Match.MAPPED and len(counts) > (width or len(counts)) + _ignored_in(pairs, width):
        return True
    if first.handed.get(key):
        return False
    repeats = sum(counts.values()) - len(counts)
    numbered = is_numbering(pairs)
    if match == Match.MAPPED:
        # A batch that has the classes as one-hot rows needs no other column for them.
        return numbered or len(counts) < 2 or repeats < _REPEATS or width in first.one_hot_widths
    bypassed = key in first.handed
    if _is_flat(counts):
        # Adversarial and contrastive losses make up targets of all zeros or all ones, which a flag may be too.
        made = {one for batch in first.batches[:3] for read, _ in batch.targets for one in values_of(read)}
        return bypassed or len(made) > 1
    return numbered and (bypassed or not repeats)


def _ignored_in(pairs: Pairs, width: int) -> bool:
    return any(_is_ignored(target, width) for target in {target for _, read in pairs for target in read})
