"""The samples that an app can load: their labels, and which of them a plan's share means."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.labels import MAX_LABELS, label_name
from tracekit.planning.assignments import SamplePool, Share
from tracekit.schema import Phase
from tracekit_flower.recorder.client.pytorch import batches
from tracekit_flower.recorder.client.pytorch.labels import HINT, USUAL_NAMES, NoLabelsError, named_label_counts

_HELD_OUT = 5  # Of the samples that an app offers for both training and evaluation, one in five is for evaluation.
_MOST_NUMBERED = 100_000


@dataclass(frozen=True, eq=False)
class SampleSet:
    """An app's training data, or its evaluation data."""

    size: int
    rows: NDArray[np.int64]
    """The samples that may be dealt out."""
    labels: tuple[str, ...] | None
    """The labels that occur, as clients report them. None if the samples have no classes."""
    codes: NDArray[Any]
    """For every sample, its position in `labels`."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Class names by label, where the data set has them."""
    digest: str = ""
    """A hash of some of the samples, where a DataLoader shows them."""

    def counts(self) -> dict[str, int]:
        """Samples that may be dealt out, by label."""
        counts = np.bincount(self.codes[self.rows], minlength=len(self.labels or ()))
        return dict(zip(self.labels or (), counts.tolist(), strict=False))

    def each_label(self) -> list[str]:
        """Every sample's label, which is empty if the samples have no classes."""
        labels: list[str] = np.array(self.labels or [""])[self.codes].tolist()
        return labels

    def same_labels(self, other: object) -> bool:
        return isinstance(other, SampleSet) and self.labels == other.labels and np.array_equal(self.codes, other.codes)

    def same_as(self, other: "SampleSet") -> bool:
        return self.same_labels(other) and np.array_equal(self.rows, other.rows)


def as_sample_set(labels: Any) -> SampleSet:
    return labels if isinstance(labels, SampleSet) else make_sample_set(len(labels), labels)


def make_sample_set(size: int, labels: Any = None, names: Sequence[str] = ()) -> SampleSet:
    """A set of `size` samples. It has classes if the `labels` are whole numbers, text or one-hot rows."""
    values = np.asarray(() if labels is None else labels)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    elif values.ndim == 2 and np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all():
        values = values.argmax(axis=1)
    if values.dtype.kind in "fb":
        whole = np.isfinite(values).all() and (values == np.round(values)).all()
        values = values.astype(np.int64) if whole else np.zeros(0)
    if values.shape != (size,):
        return SampleSet(size, np.arange(size), None, np.zeros(size, np.uint8))
    if values.dtype.kind in "OSU":
        try:
            values = np.array([label_name(value) for value in values.tolist()], str)
        except ValueError:
            return make_sample_set(size)
    found, codes = np.unique(values, return_inverse=True)
    texts = tuple(map(label_name, found))
    named = {str(number): name for number, name in enumerate(names)} if len(set(names)) == len(names) else {}
    # Folders 0, 1, 10, 2 have the labels 0, 1, 2, 3. A recorded "2" means the label, and not the folder of that name.
    if any(name != label and name in named for label, name in named.items()):
        named = {}
    codes = codes.astype(np.min_scalar_type(len(texts)))
    return SampleSet(size, np.arange(size), texts, codes, named if named.keys() >= set(texts) else {})


def separate(sets: Mapping[Phase, SampleSet], identities: Mapping[Phase, Sequence[Hashable]]) -> dict[Phase, SampleSet]:
    """Give each sample that is in both sets to one of them, so that nobody trains on what anybody evaluates on."""
    train, evaluate = sets["train"], sets["evaluate"]
    twins = {identity: row for row, identity in enumerate(_numbered(identities["evaluate"]))}
    shared = [(row, twins[it]) for row, it in enumerate(_numbered(identities["train"])) if it in twins]
    pairs = np.array(shared, np.int64).reshape(-1, 2)
    pairs = pairs[np.argsort(train.codes[pairs[:, 0]], kind="stable")]
    held_out = np.arange(len(pairs)) % _HELD_OUT == _HELD_OUT - 1
    return {
        "train": replace(train, rows=np.setdiff1d(train.rows, pairs[held_out, 0])),
        "evaluate": replace(evaluate, rows=np.setdiff1d(evaluate.rows, pairs[~held_out, 1])),
    }


def _numbered(identities: Iterable[Hashable]) -> Iterable[tuple[Hashable, int]]:
    """Each identity with its count so far, since a duplicate in a data set is a sample of its own."""
    seen: Counter[Hashable] = Counter()
    for identity in identities:
        seen[identity] += 1
        yield identity, seen[identity]


def class_names(sets: Iterable[SampleSet]) -> dict[str, str]:
    """The class's name for each label, in the order of the class numbers, which need not all occur."""
    labels: set[str] = set()
    names: dict[str, str] = {}
    for samples in sets:
        labels.update(samples.labels or (), samples.names)
        names = {**samples.names, **names}
    order = sorted(labels)
    if labels and all(re.fullmatch("0|[1-9][0-9]*", label) for label in labels):
        numbers = sorted(map(int, labels))
        order = [str(number) for number in (range(numbers[-1] + 1) if numbers[-1] < _MOST_NUMBERED else numbers)]
    return {label: names.get(label, label) for label in order}


class SamplePicker:
    """Turns a plan's shares into sample indices. `classes` has the plan's class for each label."""

    def __init__(self, samples: SampleSet, classes: Mapping[str, str], totals: Mapping[str, int], seed: int) -> None:
        self._rows = samples.rows
        self._starts: dict[str, int] | None = None
        if classes and samples.labels is not None:
            names = [classes[label] for label in samples.labels]
            self._pool = SamplePool(samples.codes[samples.rows].astype(np.int64), names, seed)
        else:  # The plan's classes are laid end to end over the one that there is.
            self._pool = SamplePool(np.zeros(len(samples.rows), np.int64), [""], seed)
            self._starts = dict(zip(totals, accumulate(totals.values(), initial=0), strict=False))

    def indices(self, share: Share) -> NDArray[np.int64]:
        if self._starts is None:
            return self._rows[self._pool.indices(share)]
        runs = [self._pool.indices({"": (self._starts[name] + start, n)}) for name, (start, n) in share.items() if n]
        return self._rows[np.sort(np.concatenate([np.zeros(0, np.int64), *runs]))]


class LabelReader:
    """Gives a batch's labels. Unless it is told their key, it chooses one with the first batch and keeps to it.

    The data is dealt out before the app computes any loss. So unlike the recorder, this goes by names and positions.
    """

    def __init__(self, told: str | None) -> None:
        self._told = told
        self.key: str | None = None
        self.problem: str | None = None

    def __call__(self, batch: Any, size: int) -> NDArray[Any] | None:
        parts = batches.parts_of(batch)
        values = {key: batches.values_of(column) for key, column in batches.columns_of(parts, size).items()}
        try:
            self.key = self.key or self._choose(values, list(parts))
        except NoLabelsError as error:
            self.problem = str(error)
        return np.asarray(values[self.key]) if self.key in values else None

    def _choose(self, values: dict[str, list[Any]], keys: list[str]) -> str:
        if self._told is not None:
            named_label_counts(values, keys, self._told)
            return self._told
        usual = [key for key in keys if key.rpartition(".")[2].lower() in USUAL_NAMES]
        if not usual and "1" in keys and {key.partition(".")[0] for key in keys} == {"0", "1"}:
            usual = ["1"]
        candidates = usual or [key for key in keys if key.partition(".")[0] != "0"]
        found = [key for key in candidates if _may_be_classes(values, key, bool(usual))]
        if len(found) > 1:
            raise NoLabelsError(f"the labels could be any of {found}; {HINT}")
        if not found:
            raise NoLabelsError(f"no part of the batches {keys} is clearly one class a sample; if one is, {HINT}")
        return found[0]


def _may_be_classes(values: dict[str, list[Any]], key: str, usual: bool) -> bool:
    try:
        counts = named_label_counts(values, (), key)
    except NoLabelsError:
        return False
    if usual and len(counts) <= len(values[key]) / 2:
        return True
    # Texts and file names are strings too, and ids are large numbers.
    return all(not isinstance(value, str | bytes) and value < MAX_LABELS for value in values[key])
