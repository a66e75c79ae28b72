"""From the uses of one call to a client's values. `weight` is the `num-examples` of its reply."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.labels import count_labels
from tracekit_flower.recorder.client.frameworks.uses import Use
from tracekit_flower.recorder.client.pytorch.inference import Inferred


def infer(phase: str, uses: Sequence[Use], weight: Any, pytorch: Inferred) -> Inferred:
    """The client's values. What was seen of a PyTorch loop comes first, unless that loop was the framework's own."""
    use = main_use(phase, uses, weight)
    if use is None or (pytorch.values and (phase == "train" or not use.wraps_pytorch)):
        return pytorch
    prefix = "" if phase == "train" else "eval_"
    inferred = Inferred(dict(use.values), steps=use.steps) if phase == "train" else Inferred()
    if use.size is None:
        return inferred
    inferred.values[f"{prefix}volume"] = use.size
    if use.partial:
        inferred.partial |= {f"{prefix}volume", f"{prefix}label_counts"}
    if not use.classifies:
        inferred.why_no_labels = "the model is no classifier"
    elif use.targets is None or len(use.targets) > use.size:
        inferred.why_no_labels = "the framework was not given one label a sample"
    else:
        try:
            inferred.values[f"{prefix}label_counts"] = count_labels(use.targets)
        except ValueError as error:
            inferred.why_no_labels = f"the target {error}"
    return inferred


def main_use(phase: str, uses: Sequence[Use], weight: Any) -> Use | None:
    """The training or the evaluation as one use. Of several, it is the last that has as many samples as the reply."""
    found = trainings(uses, weight) if phase == "train" else _evaluations(uses, weight)
    if counted := [use for use in found if _has_size(use, weight)]:
        return counted[-1]
    if len({use.size for use in found}) > 1:
        return replace(max(found, key=lambda use: use.size or 0), partial=True)
    return found[-1] if found else None


def _has_size(use: Use, weight: Any) -> bool:
    return bool(weight) and use.size in (weight, math.floor(weight * (1.0 - use.held_out)))


def trainings(uses: Sequence[Use], weight: Any) -> list[Use]:
    """One use for each model and its samples, without those that only give a model its shape."""
    groups: dict[tuple[int, Any], list[Use]] = {}
    for use in uses:
        if use.kind in ("fit", "batch"):
            groups.setdefault((id(use.model), _samples_key(use) if use.kind == "fit" else None), []).append(use)
    joined = [_join_fits(group) if key[1] else _join_batches(group, weight) for key, group in groups.items()]
    return [use for use in joined if _has_size(use, weight) or not _only_shapes(use, weight)]


def _samples_key(use: Use) -> tuple[int | None, int | None]:
    """The same for fits on the same samples, in whatever order."""
    if use.source is not None:
        return use.size, id(use.source)
    if use.targets is None or use.targets.dtype == object:
        return use.size, None
    return use.size, hash(np.sort(use.targets, axis=0).tobytes())


def _only_shapes(use: Use, weight: Any) -> bool:
    return use.blank or _is_token(use) or _is_small(use, weight)


def _is_token(use: Use) -> bool:
    """Whether there are at most two samples of each class, as when a fit only tells a model its classes."""
    if use.size is None or use.targets is None or not use.classifies:
        return use.size is not None and use.size <= 2
    try:
        return max(count_labels(use.targets).values(), default=0) <= 2
    except ValueError:
        return False


def _is_small(use: Use, weight: Any) -> bool:
    """Whether one call had under half of the samples that the reply counts, so that the training was something else."""
    if use.size is None or not weight:
        return False
    return bool(weight > 2 * use.size and weight != use.size * use.values.get("epochs", 1))


def _total(numbers: Sequence[int | None]) -> int | None:
    return None if None in numbers else sum(filter(None, numbers))


def _join_fits(fits: Sequence[Use]) -> Use:
    values = {name: value for name, value in fits[0].values.items() if name != "epochs"}
    epochs = _total([fit.values.get("epochs") for fit in fits])
    if epochs is not None:
        values["epochs"] = epochs
    return replace(fits[0], values=values, steps=_total([fit.steps for fit in fits]))


def _join_batches(batches: Sequence[Use], weight: Any) -> Use:
    """Batches as one use. The number of times that each sample comes up is the number of epochs."""
    if len(batches) > 1 and _begins_with_a_dummy(batches, weight):
        batches = batches[1:]
    if len(batches) == 1:
        return replace(batches[0], values=batches[0].values | {"epochs": 1})
    rows: list[Hashable] = [row for batch in batches for row in batch.rows or ()]
    targets = _targets_of(batches)
    if targets is not None:
        rows = list(zip(rows, map(repr, targets.tolist()), strict=True))
    joined = replace(batches[0], values=dict(batches[0].values), size=None, targets=None, blank=False)
    largest = max(batch.size or 0 for batch in batches)
    epochs = _epochs(Counter(rows), weight)
    is_whole = epochs == len(batches)
    joined.steps = _total([batch.steps or (None if is_whole else 1) for batch in batches])
    if not is_whole:
        joined.values["batch_size"] = min(largest, joined.values.get("batch_size", largest))
    if epochs:
        joined.values["epochs"] = epochs
    elif not weight or weight < len(set(rows)):
        return joined  # The samples may be changed in each epoch, so nothing tells how many they are.
    kept = _once_each(rows, epochs or len(rows))
    targets = None if targets is None else targets[kept]
    return replace(joined, size=len(kept) if epochs else int(weight), targets=targets, partial=not epochs)


def _targets_of(uses: Sequence[Use]) -> NDArray[Any] | None:
    targets = [use.targets for use in uses if use.targets is not None]
    return np.concatenate(targets) if len(targets) == len(uses) else None


def _once_each(rows: Sequence[Hashable], epochs: int) -> list[int]:
    """One position for each sample. Equal samples are told apart only by how often they come up."""
    seen: Counter[Hashable] = Counter()
    kept = []
    for position, row in enumerate(rows):
        if seen[row] % epochs == 0:
            kept.append(position)
        seen[row] += 1
    return kept


def _begins_with_a_dummy(batches: Sequence[Use], weight: Any) -> bool:
    """Whether the first batch is unlike any that begins an epoch, or is all that keeps the epochs from being whole."""
    sizes = [batch.size or 0 for batch in batches]
    if weight and weight > 1 and sum(sizes) % weight == 0:
        return False
    is_odd = sizes[0] < sizes[1] or batches[0].blank > batches[1].blank
    return is_odd or bool(weight and weight > 1 and sum(sizes[1:]) % weight == 0)


def _epochs(times: Counter[Hashable], weight: Any) -> int | None:
    """How many whole passes make each sample come up this many `times`, if any number does."""
    total, common = sum(times.values()), math.gcd(*times.values())
    if common > 1 and weight == total:  # The reply counts the samples of every epoch.
        return common
    if weight and weight >= len(times) and total % weight == 0 and common % (total // weight) == 0:
        return int(total // weight)
    is_changed = common == 1 and weight and weight > 1 and total % weight == 0
    is_cut_short = weight and weight > len(times) and weight != total
    return common if set(times.values()) == {common} and not (is_changed or is_cut_short) else None


def _evaluations(uses: Sequence[Use], weight: Any) -> list[Use]:
    """Each evaluation, with those that have targets last. Batches that add up to the reply's count are one."""
    metrics = [use for use in uses if use.kind == "metric"]
    found = []
    for kind in ("predict", "score"):
        calls = [use for use in uses if use.kind == kind and not use.blank]
        if len(calls) > 1 and _total([use.size for use in calls]) == weight:
            calls = [replace(calls[0], size=int(weight), targets=_targets_of(calls))]
        found += [_with_targets(use, metrics) if kind == "predict" else use for use in calls]
    return found


def _with_targets(prediction: Use, metrics: Sequence[Use]) -> Use:
    """A prediction with the targets that it was measured against, if all metrics have the same ones."""
    targets = [metric.targets for metric in metrics if metric.size == prediction.size and metric.targets is not None]
    if targets and all(np.array_equal(targets[0], other) for other in targets):
        return replace(prediction, targets=targets[0])
    return prediction
