"""Whether the samples of one of an app's data sets are among those of another, as training would see them."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tracekit.schema import Phase
from tracekit_torch.steering.datasets import identities, narrow

_SPOTS, _MOST_READ = 48, 512
_SKETCHED = 256
_DEEPEST = 4
_NOISE = 1.5  # Two draws of one sample are at most this many times as far apart as is usual, on average.


class LabelledDataset(NamedTuple):
    """A data set, and the label of each of its samples."""

    dataset: Any
    labels: Sequence[Hashable]


class Overlap(NamedTuple):
    """How many samples were looked for, how many of them were missing, and whether any was there in another form."""

    size: int
    missing: int
    changed: bool


class WholeData:
    """All the samples of an app. `reseed` is called before each is read, so that augmentation repeats itself."""

    def __init__(self, parts: Mapping[Phase, LabelledDataset], reseed: Callable[[], None]) -> None:
        self._parts, self._reseed = parts, reseed
        self._stored = {phase: identities(part.dataset) for phase, part in parts.items()}

    def overlap(self, phase: Phase, part: LabelledDataset) -> Overlap:
        """Look for the samples of `part`: by how they are stored if that tells, since reading all is slow."""
        stored = identities(part.dataset)
        by_storage = _overlap(stored, part.labels, self._labels_by_storage)
        if by_storage.missing < by_storage.size or not stored:
            return by_storage._replace(changed=by_storage.changed or self._looks_different(phase, part, stored))
        spots = _spots(len(stored))
        draws = [self._numbers(part.dataset, row) for row in spots]
        noise = _distance(draws, [self._numbers(part.dataset, row) for row in spots])
        if noise:
            return self._nearby(draws, [part.labels[row] for row in spots], noise)
        rows = _spots(len(stored), _MOST_READ)
        return _overlap(self._contents(part.dataset, rows), [part.labels[row] for row in rows], self._labels_by_content)

    @cached_property
    def _labels_by_storage(self) -> dict[Hashable, set[Hashable]]:
        return self._labels_by(self._stored)

    @cached_property
    def _labels_by_content(self) -> dict[Hashable, set[Hashable]]:
        parts = self._parts.items()
        return self._labels_by({phase: self._contents(part.dataset, range(len(part.labels))) for phase, part in parts})

    @cached_property
    def _sketches(self) -> tuple[NDArray[Any], NDArray[Any]]:
        parts = self._parts.values()
        sketches = [_sketch(self._numbers(part.dataset, row)) for part in parts for row in range(len(part.labels))]
        return np.array(sketches), np.array([label for part in parts for label in part.labels])

    def _labels_by(self, keys: Mapping[Phase, Sequence[Hashable]]) -> dict[Hashable, set[Hashable]]:
        labels: dict[Hashable, set[Hashable]] = {}
        for phase, part in self._parts.items():
            for key, label in zip(keys[phase], part.labels, strict=True):
                labels.setdefault(key, set()).add(label)
        return labels

    def _looks_different(self, phase: Phase, part: LabelledDataset, stored: Sequence[Hashable]) -> bool:
        """Whether samples that are stored alike come out otherwise than a replay would deliver them from the whole."""
        rows: dict[Hashable, int] = {key: row for row, key in enumerate(self._stored[phase])}
        shared = [row for row, key in enumerate(stored) if key in rows]
        shared = [shared[spot] for spot in _spots(len(shared))]
        twins = np.array([rows[stored[row]] for row in shared], np.int64)
        delivered = narrow(self._parts[phase].dataset, twins, like=part.dataset)
        own = [self._numbers(part.dataset, row) for row in shared]
        distance = _distance(own, [self._numbers(delivered, row) for row in range(len(shared))])
        # A generator that the app keeps for itself is not reseeded, so even one sample may differ from draw to draw.
        return distance > 0 and distance > _NOISE * _distance(own, [self._numbers(part.dataset, row) for row in shared])

    def _nearby(self, draws: Sequence[NDArray[Any]], labels: Sequence[Hashable], noise: float) -> Overlap:
        """For samples that differ from draw to draw: a sample is there if one of its label is within that noise."""
        sketches, known = self._sketches
        missing = 0
        for draw, label in zip(draws, labels, strict=True):
            distances = np.abs(sketches[known == label] - _sketch(draw)).mean(axis=1)
            missing += bool(distances.min(initial=np.inf) > _NOISE * noise)
        return Overlap(len(draws), missing, changed=False)

    def _contents(self, dataset: Any, rows: Iterable[int]) -> list[int]:
        return [hash(self._numbers(dataset, row).tobytes()) for row in rows]

    def _numbers(self, dataset: Any, row: int) -> NDArray[Any]:
        """A sample's input, which is the largest of its parts."""
        self._reseed()
        return np.nan_to_num(max(_arrays(dataset[row]), key=len, default=np.zeros(0)).astype(np.float32))


def _overlap(keys: Sequence[Hashable], labels: Sequence[Hashable], known: Mapping[Hashable, set[Hashable]]) -> Overlap:
    found = [label in known[key] for key, label in zip(keys, labels, strict=True) if key in known]
    return Overlap(len(keys), len(keys) - len(found), changed=not all(found))


def _spots(size: int, most: int = _SPOTS) -> list[int]:
    return np.random.default_rng(0).permutation(size)[:most].tolist()


def _sketch(numbers: NDArray[Any]) -> NDArray[Any]:
    """The same amount of numbers for any sample."""
    places = np.linspace(0, len(numbers), _SKETCHED, endpoint=False).astype(np.int64)
    return numbers[places] if len(numbers) else np.zeros(_SKETCHED, np.float32)


def _distance(first: Sequence[NDArray[Any]], second: Sequence[NDArray[Any]]) -> float:
    """The mean difference between the numbers of paired samples."""
    pairs = ((a, b) if len(a) == len(b) > 0 else (_sketch(a), _sketch(b)) for a, b in zip(first, second, strict=True))
    return sum(float(np.abs(a - b).mean()) for a, b in pairs) / max(len(first), 1)


def _arrays(sample: Any, depth: int = 0) -> Iterator[NDArray[Any]]:
    """Each part of a sample, as a flat array of numbers."""
    if isinstance(sample, torch.Tensor):
        yield torch.real(sample.detach().cpu().to_dense()).float().numpy().ravel()
    elif isinstance(sample, str | bytes):
        yield np.frombuffer(sample.encode(errors="replace") if isinstance(sample, str) else sample, np.uint8)
    elif isinstance(sample, int | float) or hasattr(sample, "__array_interface__"):
        values = np.asarray(sample).ravel()
        yield from [values] if values.dtype.kind in "biuf" else _arrays(repr(values.tolist()))
    elif isinstance(sample, list) and all(isinstance(item, int | float) for item in sample):
        yield np.array(sample, np.float64)
    elif depth < _DEEPEST:
        parts = sample if isinstance(sample, Mapping | list | tuple) else getattr(sample, "__dict__", {})
        for part in parts.values() if isinstance(parts, Mapping) else parts:
            yield from _arrays(part, depth + 1)
