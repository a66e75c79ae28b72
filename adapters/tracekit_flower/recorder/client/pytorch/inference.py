"""From the events of one call to a client's values."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np

from tracekit_flower.recorder.client.pytorch import labels
from tracekit_flower.recorder.client.pytorch.batches import values_of
from tracekit_flower.recorder.client.pytorch.labels import NoLabelsError, TrainingLabels
from tracekit_flower.recorder.client.pytorch.loop import (
    Batch,
    BatchSource,
    Loop,
    Pass,
    Samples,
    length,
    positions_in,
    size_in,
)

_WHOLE_DATASET = {"SequentialSampler", "RandomSampler", "WeightedRandomSampler", "UniformWithReplacementSampler"}


@dataclass
class Inferred:
    """What was seen of the app's loop."""

    values: dict[str, Any] = field(default_factory=dict)
    partial: set[str] = field(default_factory=set)
    steps: int | None = None
    label_column: str | None = None  # Where in a batch the labels were counted, in words.
    why_no_labels: str | None = None


def infer_training(loop: Loop, label_key: str | None, training: TrainingLabels) -> Inferred:
    """The values of a training. What an evaluation needs to know of its labels is entered in `training`."""
    if loop.broken or not loop.optimizers:
        return Inferred()
    main = max(loop.optimizers.values(), key=lambda optimizer: optimizer.steps)
    inferred = Inferred({"optimizer": main.name}, steps=main.steps)
    if main.learning_rate is not None:
        inferred.values["learning_rate"] = main.learning_rate
    groups = _training_passes(loop)
    if groups:
        passes = max(groups, key=lambda group: sum(size_in(one.batches) for one in group))
        # A turn may train several models, or parts of one, in turn. Its epochs and its steps are of the same one.
        own = [one for one in passes if main in one.optimizers] or passes
        _enter_schedule(inferred, own, len(set().union(*(one.optimizers for one in own))) or len(loop.optimizers))
        _enter_data(inferred, _samples_of(passes), "", label_key, training)
    if len(groups) > 1:
        inferred.partial |= {"epochs", "volume", "label_counts"}
    return inferred


def infer_evaluation(loop: Loop, label_key: str | None, training: TrainingLabels | None, weight: Any) -> Inferred:
    """The values of an evaluation. `training` is None until the client has trained. `weight` is its `num-examples`."""
    inferred = Inferred()
    if loop.broken:
        return inferred
    if training is None:  # Personalized clients fine-tune before they evaluate.
        training = {}
        for tuned in _training_passes(loop):
            with suppress(NoLabelsError):
                labels.in_training(_samples_of(tuned), training)
    passes = [one for one in loop.passes if one.batches and not _is_training(one, len(loop.optimizers))]
    passes = [one for one in passes if one.is_whole()] or passes
    # Two samplers over one data set are two splits of it.
    groups: dict[tuple[int, int], list[Pass]] = {}
    for one in passes:
        sampler = one.source.samplers()[-1]
        split = 0 if one.source.stream or hasattr(sampler, "data_source") else id(sampler)
        groups.setdefault((id(one.source.dataset), split), []).append(one)
    candidates = [_samples_of(group) for group in groups.values()]
    candidates = [samples for samples in candidates if samples.volume == weight] or candidates
    if candidates:
        _enter_data(inferred, candidates[-1], "eval_", label_key, training)
    if len(candidates) > 1:
        inferred.partial |= {"eval_volume", "eval_label_counts"}
    return inferred


def _training_passes(loop: Loop) -> list[list[Pass]]:
    """The passes that were trained on, grouped by data set."""
    groups: dict[int, list[Pass]] = {}
    for one in loop.passes:
        if _is_training(one, len(loop.optimizers)):
            groups.setdefault(id(one.source.dataset), []).append(one)
    return list(groups.values())


def _is_training(one: Pass, optimizers: int) -> bool:
    updates = sum(one.accumulations.values())
    # Many steps that all come after the last batch ran on data that was set aside, or on other data altogether. Two
    # may, since some loaders fetch a batch ahead.
    return updates > 1 or (updates == 1 and 0 < one.steps <= optimizers * min(len(one.batches), 2))


def _enter_schedule(inferred: Inferred, passes: Sequence[Pass], optimizers: int) -> None:
    """Enter the batch size, the accumulation and the epochs."""
    source = passes[0].source
    if batch_size := _stated_batch_size(source) or max(batch.size or 0 for one in passes for batch in one.batches):
        inferred.values["batch_size"] = batch_size

    counts = sum((Counter(one.accumulations) for one in passes), Counter[int]())
    usual = max(counts, key=lambda batches: (counts[batches], batches))
    # Opacus cuts a batch into pieces to save memory, and the batch size above is that of the whole.
    cut = type(source.sampler).__name__ == "BatchSplittingSampler"
    every_batch = sum(one.steps for one in passes) >= optimizers * sum(len(one.used()) for one in passes)
    inferred.values["accumulation"] = 1 if cut or every_batch else usual

    whole = [one for one in passes if one.is_whole()]
    rest = sum(len(one.used()) for one in passes if not one.is_whole())
    per_pass = len(whole[0].batches) if whole else None
    if not whole and not source.stream:
        per_pass = length(source.sampler)
    inferred.values["epochs"] = len(whole) + (math.ceil(rest / per_pass) if per_pass else 1)
    # `itertools.cycle` goes on from its cache, unseen.
    if rest or any(one.late_steps > optimizers for one in passes):
        inferred.partial.add("epochs")


def _stated_batch_size(source: BatchSource) -> Any:
    """A sampler's setting, or the expected size under Poisson sampling."""
    samplers = source.samplers()
    poisson: Any = next((sampler for sampler in samplers if hasattr(sampler, "sample_rate")), None)
    if hasattr(poisson, "num_samples"):
        return round(poisson.sample_rate * poisson.num_samples)
    sizes = (getattr(sampler, "batch_size", None) for sampler in samplers)
    return next((size for size in sizes if isinstance(size, int)), None)


def _enter_data(inferred: Inferred, samples: Samples, prefix: str, key: str | None, training: TrainingLabels) -> None:
    """Enter the volume and the label counts. `prefix` is "eval_" for an evaluation, and `key` is the user's choice."""
    if samples.volume is None:
        return
    inferred.values[f"{prefix}volume"] = samples.volume
    if not samples.volume_known:
        inferred.partial |= {f"{prefix}volume", f"{prefix}label_counts"}
    find = labels.in_evaluation if prefix else labels.in_training
    try:
        if key is None:
            key, counts = find(samples, training)
        else:
            counts = labels.named_label_counts(samples.columns, samples.passes[0].keys, key)
        inferred.values[f"{prefix}label_counts"] = counts
        inferred.label_column = labels.described(key)
    except NoLabelsError as error:
        inferred.why_no_labels = str(error)


def _samples_of(passes: Sequence[Pass]) -> Samples:
    passes = [one for one in passes if not one.redundant]
    source = passes[0].source
    longest = max(passes, key=lambda one: size_in(one.used()))
    complete = longest.is_whole() and not getattr(source.sampler, "drop_last", False)
    batches = [batch for one in passes for batch in one.used()]
    if all(batch.positions is not None for batch in batches):
        _, firsts = np.unique(positions_in(batches), return_index=True)
        complete = complete and len(firsts) == size_in(longest.batches)
        # The batches after the last new sample add nothing.
        last = np.searchsorted(np.cumsum([batch.size for batch in batches]), firsts.max(initial=0), "right")
        batches = batches[: last + 1]
    else:
        # Without positions nothing tells a sample from its repetition in another pass.
        batches = longest.used()
        firsts = np.arange(size_in(batches))
    volume = _stated_volume(source, batches, complete)
    if any(batch.size is None for batch in batches):
        return Samples(passes, {}, volume, True)
    filled = [batch for batch in batches if batch.size]
    columns = {}
    for key in filled[0].columns if filled else ():
        if all(key in batch.columns for batch in filled):
            values = list(chain.from_iterable([values_of(batch.columns[key]) for batch in filled]))
            columns[key] = values if len(values) == len(firsts) else [values[first] for first in firsts.tolist()]
    if volume is not None and volume >= len(firsts):
        return Samples(passes, columns, volume, True)
    return Samples(passes, columns, len(firsts), complete)


def _stated_volume(source: BatchSource, batches: Sequence[Batch], complete: bool) -> int | None:
    """How many samples the passes drew from, where the loader tells that better than a count does."""
    if not source.collated and any(batch.positions is None and batch.size != 1 for batch in batches):
        return None  # Its lengths are in batches.
    if source.stream:
        return None if complete and all(batch.size is not None for batch in batches) else length(source.dataset)
    *outer, sampler = source.samplers()
    if type(sampler).__name__ in _WHOLE_DATASET:
        return length(getattr(sampler, "data_source", source.dataset))
    if complete or not outer:
        return None
    drawn, size = length(sampler), length(source.dataset)
    return drawn if drawn is not None and size is not None and drawn <= size else None
