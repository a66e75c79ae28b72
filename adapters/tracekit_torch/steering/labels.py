"""The label of every sample of a data set, read without decoding the samples where that is possible."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import TensorDataset

from tracekit_torch.steering.datasets import LABEL_NAMES, Rows, is_table, unwrap
from tracekit_torch.steering.finding import Source

LabelsOf = Callable[[Any, int], NDArray[Any] | None]
_BATCH = 64
_ARRAYS = (np.ndarray, torch.Tensor)


def read_labels(source: Source, labels_of: LabelsOf) -> tuple[NDArray[Any] | None, Sequence[str]]:
    """The labels as training sees them (None if the samples have none), and the classes' names if there are any.

    `labels_of` finds the labels in a batch of a given size. A stored column counts once real batches agree with it.
    """
    size = len(source.dataset)
    spots = np.random.default_rng(0).permutation(size)[: 2 * _BATCH]
    seen = _scan(source, spots, labels_of)
    if seen is None:
        return None, ()
    root, rows = unwrap(source.dataset, wrappers=True)
    for column, names in _columns(root):
        values, firsts, codes = np.unique(column[rows], return_index=True, return_inverse=True)
        if len(values) > max(size // 2, _BATCH):
            continue
        # The app may renumber its labels, so each stored value is looked up once.
        meanings = _scan(source, firsts, labels_of)
        if meanings is not None and np.array_equal(meanings[codes[spots]], seen):
            return meanings[codes], names if np.array_equal(meanings, values) else ()
    return _scan(source, np.arange(size), labels_of), ()


def identities(dataset: Any) -> list[tuple[int, int]]:
    """For each sample, a value that the same sample has in any other part of the same data."""
    root, rows = unwrap(dataset, wrappers=True)
    for stored in _inputs(root):  # Parts are usually copies, so only their content can tell.
        hashes = [_digest(stored[row]) for row in rows.tolist()]
        if isinstance(root, TensorDataset) or len(set(hashes)) > len(hashes) / 2:  # Else it may be a kind of label.
            return [(0, digest) for digest in hashes]
    if is_table(root) and root._indices is not None:
        rows = root._indices.column(0).to_numpy()[rows]
        root = type(root)(root.data, info=root.info, fingerprint="whole")
    whole = hash((len(root), *(tuple(column.tolist()) for column, _ in _columns(root))))
    return [(whole, row) for row in rows.tolist()]


def _inputs(root: Any) -> Iterator[Any]:
    """What may hold the samples of a data set in memory: rows of numbers, texts or files' names."""
    if isinstance(root, TensorDataset):
        yield root.tensors[0]
    elif isinstance(root, list):
        if all(isinstance(sample, tuple) and isinstance(sample[0], _ARRAYS) for sample in root):
            yield [sample[0] for sample in root]
    elif not is_table(root):
        for name, value in getattr(root, "__dict__", {}).items():
            rows = isinstance(value, _ARRAYS) and value.ndim > 1 and not isinstance(value, np.memmap)
            texts = isinstance(value, list) and all(isinstance(item, str | PurePath) for item in value)
            if (rows or texts) and name not in LABEL_NAMES and len(value) == len(root):
                yield value


def _digest(sample: Any) -> int:
    if isinstance(sample, torch.Tensor):
        sample = sample.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return hash(sample.tobytes() if isinstance(sample, np.ndarray) else sample)


def _columns(root: Any) -> Iterator[tuple[NDArray[Any], Sequence[str]]]:
    if is_table(root):
        for name, feature in root.features.items():
            if hasattr(feature, "names") or (name.lower() in LABEL_NAMES and hasattr(feature, "dtype")):
                column = root.with_format("arrow", columns=[name])[:][name].to_numpy()
                yield column, getattr(feature, "names", ())
        return
    stored = root.tensors[1:] if isinstance(root, TensorDataset) else [getattr(root, n, None) for n in LABEL_NAMES]
    names = getattr(root, "classes", ())
    for values in stored:
        if isinstance(values, list | np.ndarray | torch.Tensor) and len(values) == len(root):
            if isinstance(values, list) and not all(np.isscalar(value) for value in values):
                continue
            column = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
            if column.size == len(root):
                yield column.reshape(-1), [str(name) for name in names] if isinstance(names, list | tuple) else ()


def _scan(source: Source, indices: Rows, labels_of: LabelsOf) -> NDArray[Any] | None:
    found = []
    for start in range(0, len(indices), _BATCH):
        samples = [source.dataset[index] for index in indices[start : start + _BATCH].tolist()]
        labels = labels_of(source.collate(samples), len(samples))
        if labels is None or len(labels) != len(samples):
            return None
        found.append(labels)
    return np.concatenate(found) if found else None
