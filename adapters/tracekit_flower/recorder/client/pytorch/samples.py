"""The samples behind some passes over one data set, each counted once however often it was drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from tracekit_flower.recorder.client.pytorch.batches import values_of
from tracekit_flower.recorder.client.pytorch.loops import Batch, Pass, Source, length, positions_in, size_in

_WHOLE_DATASET = {"SequentialSampler", "RandomSampler", "WeightedRandomSampler", "UniformWithReplacementSampler"}


@dataclass(frozen=True)
class Samples:
    volume: int | None
    volume_known: bool
    """False when the volume is only how many were seen."""
    columns: dict[str, list[Any]]


def samplers_of(source: Source) -> list[Any]:
    """The batch sampler, and the samplers that it draws from."""
    found = [source.sampler]
    while len(found) < 8 and (inner := getattr(found[-1], "sampler", None)) is not None:
        found.append(inner)
    return found


def is_whole(one: Pass) -> bool:
    """Lightning and others stop at the last batch, without asking for one more."""
    if not one.from_start:
        return False
    if one.ended:
        return True
    if one.source.stream:
        return size_in(one.batches) == length(one.source.dataset)
    return len(one.batches) == length(one.source.sampler)


def used(one: Pass) -> list[Batch]:
    """A step cap usually fetches one batch more than it trains on."""
    return one.batches[: one.trained_on] if one.led and not is_whole(one) else one.batches


def samples_of(passes: Sequence[Pass]) -> Samples:
    passes = [one for one in passes if not one.redundant]
    source = passes[0].source
    longest = max(passes, key=lambda one: size_in(used(one)))
    complete = is_whole(longest) and not source.drops_last
    batches = [batch for one in passes for batch in used(one)]
    if all(batch.positions is not None for batch in batches):
        _, firsts = np.unique(positions_in(batches), return_index=True)
        seen = len(firsts)
        complete = complete and seen == size_in(longest.batches)
        batches = batches[
            : int(np.searchsorted(np.cumsum([batch.size for batch in batches]), firsts.max(initial=0), "right")) + 1
        ]
    else:
        # Without positions nothing tells a sample from its repetition in another pass.
        batches = used(longest)
        seen = size_in(batches)
        firsts = np.arange(seen)
    volume = _population(source, batches, complete)
    if any(batch.size is None for batch in batches):
        return Samples(volume, True, {})
    filled = [batch for batch in batches if batch.size]
    columns = {}
    for key in filled[0].columns if filled else ():
        if all(key in batch.columns for batch in filled):
            values = list(chain.from_iterable([values_of(batch.columns[key]) for batch in filled]))
            columns[key] = values if len(values) == seen else [values[position] for position in firsts.tolist()]
    if volume is not None and volume >= seen:
        return Samples(volume, True, columns)
    return Samples(seen, complete, columns)


def _population(source: Source, batches: Sequence[Batch], complete: bool) -> int | None:
    """How many samples the passes drew from, where the loader tells that better than a count does."""
    if not source.collated and any(batch.positions is None and batch.size != 1 for batch in batches):
        return None  # Its lengths are in batches.
    if source.stream:
        return None if complete and all(batch.size is not None for batch in batches) else length(source.dataset)
    *outer, sampler = samplers_of(source)
    if type(sampler).__name__ in _WHOLE_DATASET:
        return length(getattr(sampler, "data_source", source.dataset))
    if complete or not outer:
        return None
    drawn, size = length(sampler), length(source.dataset)
    return drawn if drawn is not None and size is not None and drawn <= size else None
