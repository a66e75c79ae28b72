"""From the events of one call to a client's values."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tracekit_flower.recorder.client.profiles import Inferred
from tracekit_flower.recorder.client.pytorch.lessons import Counted, evaluation_labels, training_labels
from tracekit_flower.recorder.client.pytorch.loops import Loop, Pass, length, size_in
from tracekit_flower.recorder.client.pytorch.samples import Samples, is_whole, samplers_of, samples_of, used
from tracekit_flower.recorder.client.pytorch.targets import NoLabelsError, described, named_label_counts


def infer(loop: Loop, known: Mapping[str, Any] | None, weight: float | None) -> Inferred:
    """`known` is what the client's training showed about its labels, and `weight` the reply's number of examples."""
    inferred = Inferred()
    if not loop.broken:
        if loop.phase == "train":
            _training(loop, inferred)
        else:
            _evaluation(loop, known, weight, inferred)
    return inferred


def _trained(one: Pass, optimizers: int) -> bool:
    fed = sum(one.fed.values())
    # Many steps that all come after the last batch ran on data that was set aside, or on other data altogether. Two
    # may, since some loaders fetch a batch ahead.
    set_aside = fed == 1 and one.led > optimizers * min(len(one.batches), 2)
    return fed > 1 or (fed == 1 and one.led > 0 and not set_aside)


def _by_dataset(passes: Sequence[Pass]) -> list[list[Pass]]:
    groups: dict[int, list[Pass]] = {}
    for one in passes:
        groups.setdefault(id(one.source.dataset), []).append(one)
    return list(groups.values())


def _training(loop: Loop, inferred: Inferred) -> None:
    if not loop.steppers:
        return
    main = max(loop.steppers.values(), key=lambda stepper: stepper.steps)
    inferred.steps = main.steps
    inferred.values["optimizer"] = main.name
    if main.learning_rate is not None:
        inferred.values["learning_rate"] = main.learning_rate
    groups = _by_dataset([one for one in loop.passes if _trained(one, len(loop.steppers))])
    if not groups:
        return
    passes = max(groups, key=lambda group: sum(size_in(one.batches) for one in group))
    _pace(passes, len(loop.steppers), inferred)
    lesson = {} if loop.loss is None else loop.loss
    _data(passes, samples_of(passes), "", loop, partial(training_labels, lesson=lesson), inferred)
    if len(groups) > 1:
        inferred.partial |= {"epochs", "volume", "label_counts"}


def _pace(passes: Sequence[Pass], optimizers: int, inferred: Inferred) -> None:
    source = passes[0].source
    samplers = samplers_of(source)
    poisson = next((sampler for sampler in samplers if hasattr(sampler, "sample_rate")), None)
    stated = next(
        (sampler.batch_size for sampler in samplers if isinstance(getattr(sampler, "batch_size", None), int)), None
    )
    if poisson is not None and hasattr(poisson, "num_samples"):
        stated = round(poisson.sample_rate * poisson.num_samples)
    if batch_size := stated or max(batch.size or 0 for one in passes for batch in one.batches):
        inferred.values["batch_size"] = batch_size

    fed = sum((Counter(one.fed) for one in passes), Counter[int]())
    # Opacus cuts a batch into pieces to save memory, and the batch size above is that of the whole.
    cut = type(source.sampler).__name__ == "BatchSplittingSampler"
    every_batch = sum(one.led for one in passes) >= optimizers * sum(len(used(one)) for one in passes)
    inferred.values["accumulation"] = 1 if cut or every_batch else max(fed, key=lambda batches: (fed[batches], batches))

    whole = [one for one in passes if is_whole(one)]
    rest = sum(len(used(one)) for one in passes if not is_whole(one))
    per_pass = len(whole[0].batches) if whole else None if source.stream else length(source.sampler)
    inferred.values["epochs"] = len(whole) + (math.ceil(rest / per_pass) if per_pass else 1)
    # `itertools.cycle` goes on from its cache, unseen.
    if rest or any(one.late > optimizers for one in passes):
        inferred.partial.add("epochs")


def _evaluation(loop: Loop, known: Mapping[str, Any] | None, weight: float | None, inferred: Inferred) -> None:
    lesson = dict(known or {})
    # Personalized clients fine-tune before they evaluate.
    if loop.untaught:
        for tuned in _by_dataset([one for one in loop.passes if _trained(one, len(loop.steppers))]):
            with suppress(NoLabelsError):
                training_labels(tuned, samples_of(tuned), lesson)
    passes = [one for one in loop.passes if one.batches and not _trained(one, len(loop.steppers))]
    passes = [one for one in passes if is_whole(one)] or passes
    # Two samplers over one data set are two splits of it.
    groups: dict[tuple[int, int], list[Pass]] = {}
    for one in passes:
        sampler = samplers_of(one.source)[-1]
        split = 0 if one.source.stream or hasattr(sampler, "data_source") else id(sampler)
        groups.setdefault((id(one.source.dataset), split), []).append(one)
    candidates = [(group, samples_of(group)) for group in groups.values()]
    candidates = [pair for pair in candidates if pair[1].volume == weight] or candidates
    if candidates:
        _data(*candidates[-1], "eval_", loop, partial(evaluation_labels, lesson=lesson), inferred)
    if len(candidates) > 1:
        inferred.partial |= {"eval_volume", "eval_label_counts"}


def _data(
    passes: Sequence[Pass],
    samples: Samples,
    prefix: str,
    loop: Loop,
    find: Callable[[Sequence[Pass], Samples], Counted],
    inferred: Inferred,
) -> None:
    """Enter the volume and the label counts. `find` finds the labels unless the user has named them."""
    if samples.volume is None:
        return
    inferred.values[f"{prefix}volume"] = samples.volume
    if not samples.volume_known:
        inferred.partial |= {f"{prefix}volume", f"{prefix}label_counts"}
    try:
        if (key := loop.label_key()) is not None:
            counts = named_label_counts(samples.columns, passes[0].keys, key)
        else:
            key, counts = find(passes, samples)
        inferred.values[f"{prefix}label_counts"] = counts
        inferred.label_column = described(key)
    except NoLabelsError as error:
        inferred.why_no_labels = str(error)
