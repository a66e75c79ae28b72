"""An app's data sets: reading their labels, telling their samples apart, and narrowing one to a client's samples."""

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset

from tracekit_torch.steering.marks import Mark

Rows = NDArray[np.int64]
LabelsOf = Callable[[Any, int], NDArray[Any] | None]
"""Finds the labels in a batch of a given size."""
_LABEL_NAMES = ("targets", "labels", "label", "y", "ys", "target", "_labels")
_BATCH = 64
_DIGESTED = 32
_ARRAYS = (np.ndarray, torch.Tensor)


@dataclass(frozen=True)
class LoaderData:
    """All the samples behind one of an app's loaders, with the app's transforms."""

    dataset: Any
    collate: Callable[[list[Any]], Any]
    mark: Mark
    batch_size: int | None = None
    drop_last: bool = False

    def digest(self) -> str:
        """A hash of the tensors in a batch of evenly spaced samples, which tells other data of the same size."""
        size = len(self.dataset)
        digest = blake2b(digest_size=8)
        rows = range(0, size, max(size // _DIGESTED, 1))
        for tensor in _tensors(self.collate([self.dataset[row] for row in rows]) if size else ()):
            digest.update(tensor.detach().cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _tensors(batch: Any) -> Iterator[torch.Tensor]:
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _tensors(part)


def read_labels(loaded: LoaderData, labels_of: LabelsOf) -> tuple[NDArray[Any] | None, Sequence[str]]:
    """The labels as training sees them (None if the samples have none), and the classes' names if there are any.

    To spare decoding every sample, a stored column of labels is used if real batches agree with it.
    """
    size = len(loaded.dataset)
    spots = np.random.default_rng(0).permutation(size)[: 2 * _BATCH]
    seen = _scan(loaded, spots, labels_of)
    if seen is None:
        return None, ()
    root, rows = _unwrap(loaded.dataset, wrappers=True)
    for column, names in _columns(root):
        values, firsts, codes = np.unique(column[rows], return_index=True, return_inverse=True)
        if len(values) > max(size // 2, _BATCH):
            continue
        # The app may renumber its labels, so each stored value is looked up once.
        meanings = _scan(loaded, firsts, labels_of)
        if meanings is not None and np.array_equal(meanings[codes[spots]], seen):
            return meanings[codes], names if np.array_equal(meanings, values) else ()
    return _scan(loaded, np.arange(size), labels_of), ()


def _scan(loaded: LoaderData, indices: Rows, labels_of: LabelsOf) -> NDArray[Any] | None:
    """The labels of these samples, read from real batches."""
    found = []
    for start in range(0, len(indices), _BATCH):
        samples = [loaded.dataset[index] for index in indices[start : start + _BATCH].tolist()]
        labels = labels_of(loaded.collate(samples), len(samples))
        if labels is None or len(labels) != len(samples):
            return None
        found.append(labels)
    return np.concatenate(found) if found else None


def _columns(root: Any) -> Iterator[tuple[NDArray[Any], Sequence[str]]]:
    """The stored columns that may be labels, each with its classes' names."""
    if _is_table(root):
        for name, feature in root.features.items():
            if hasattr(feature, "names") or (name.lower() in _LABEL_NAMES and hasattr(feature, "dtype")):
                column = root.with_format("arrow", columns=[name])[:][name].to_numpy()
                yield column, getattr(feature, "names", ())
        return
    stored = root.tensors[1:] if isinstance(root, TensorDataset) else [getattr(root, n, None) for n in _LABEL_NAMES]
    names = getattr(root, "classes", ())
    for values in stored:
        if isinstance(values, list | np.ndarray | torch.Tensor) and len(values) == len(root):
            if isinstance(values, list) and not all(np.isscalar(value) for value in values):
                continue
            column = values.detach().cpu().numpy() if isinstance(values, torch.Tensor) else np.asarray(values)
            if column.size == len(root):
                yield column.reshape(-1), [str(name) for name in names] if isinstance(names, list | tuple) else ()


def identities(dataset: Any) -> list[tuple[int, int]]:
    """For each sample, a value that the same sample has in any other part of the same data."""
    root, rows = _unwrap(dataset, wrappers=True)
    for stored in _inputs(root):  # Parts are usually copies, so only their content can tell.
        hashes = [_hash(stored[row]) for row in rows.tolist()]
        if isinstance(root, TensorDataset) or len(set(hashes)) > len(hashes) / 2:  # Else it may be a kind of label.
            return [(0, digest) for digest in hashes]
    if _is_table(root) and root._indices is not None:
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
    elif not _is_table(root):
        for name, value in getattr(root, "__dict__", {}).items():
            rows = isinstance(value, _ARRAYS) and value.ndim > 1 and not isinstance(value, np.memmap)
            texts = isinstance(value, list) and all(isinstance(item, str | PurePath) for item in value)
            if (rows or texts) and name not in _LABEL_NAMES and len(value) == len(root):
                yield value


def _hash(sample: Any) -> int:
    if isinstance(sample, torch.Tensor):
        sample = sample.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return hash(sample.tobytes() if isinstance(sample, np.ndarray) else sample)


def narrow(dataset: Any, indices: Rows, like: Any) -> Any:
    """Some samples of `dataset`, with the transform of `like`, since an app may give each client its own."""
    if _is_table(dataset):
        part = dataset.select(indices, keep_in_memory=True, new_fingerprint="narrowed")
        if _is_table(like) and like.format["type"] == "custom":
            part.set_transform(
                like.format["format_kwargs"]["transform"], like.format["columns"], like.format["output_all_columns"]
            )
        return part
    if type(dataset) is TensorDataset:
        return TensorDataset(*(tensor[torch.from_numpy(indices)] for tensor in dataset.tensors))
    root, rows = _unwrap(dataset)
    own = _unwrap(like)[0]
    if type(own).__name__ == type(root).__name__ and "transform" in getattr(own, "__dict__", {}):
        root = copy.copy(root)
        root.transform = own.transform
    return Subset(root, rows[indices].tolist()) if type(dataset) is Subset else _Part(root, indices.tolist())


class _Part(Subset):
    """A Subset that keeps the attributes of the whole, with its labels narrowed too."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        whole: Any = self.dataset
        value = getattr(whole, name)
        if name in (*_LABEL_NAMES, "data", "samples") and hasattr(value, "__len__") and len(value) == len(whole):
            return [value[row] for row in self.indices] if isinstance(value, list | tuple) else value[self.indices]
        return value


def _unwrap(dataset: Any, wrappers: bool = False) -> tuple[Any, Rows]:
    """The data set behind any Subsets, and the rows of it that `dataset` has.

    With `wrappers`, also behind an app's own classes that hold a data set of their own length, as for a transform.
    """
    rows = np.arange(len(dataset))
    while True:
        if type(dataset) is Subset or (wrappers and isinstance(dataset, Subset)):
            rows = np.asarray(dataset.indices, np.int64)[rows]
            dataset = dataset.dataset
        elif wrappers and not _is_table(dataset) and (inner := _wrapped(dataset)) is not None:
            dataset = inner
        else:
            return dataset, rows


def _wrapped(dataset: Any) -> Any:
    for value in getattr(dataset, "__dict__", {}).values():
        is_dataset = isinstance(value, torch.utils.data.Dataset) or _is_table(value)
        if is_dataset and hasattr(value, "__len__") and len(value) == len(dataset):
            return value
    return None


def _is_table(dataset: Any) -> bool:
    """Whether this is a Hugging Face data set."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))
