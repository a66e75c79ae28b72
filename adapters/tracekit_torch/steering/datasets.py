"""Seeing through data sets that wrap others, and narrowing one so that it still looks like itself to its app."""

import copy
import sys
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Subset, TensorDataset

LABEL_NAMES = ("targets", "labels", "label", "y", "ys", "target", "_labels")
Rows = NDArray[np.int64]


def is_table(dataset: Any) -> bool:
    """Whether this is a Hugging Face data set."""
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def unwrap(dataset: Any, wrappers: bool = False) -> tuple[Any, Rows]:
    """The data set behind any Subsets, and the rows of it that `dataset` has.

    With `wrappers`, also behind an app's own classes that hold a data set of their own length, as for a transform.
    """
    rows = np.arange(len(dataset))
    while True:
        if type(dataset) is Subset or (wrappers and isinstance(dataset, Subset)):
            dataset, rows = dataset.dataset, np.asarray(dataset.indices, np.int64)[rows]
        elif wrappers and not is_table(dataset) and (inner := _wrapped(dataset)) is not None:
            dataset = inner
        else:
            return dataset, rows


def _wrapped(dataset: Any) -> Any:
    for value in getattr(dataset, "__dict__", {}).values():
        is_dataset = isinstance(value, torch.utils.data.Dataset) or is_table(value)
        if is_dataset and hasattr(value, "__len__") and len(value) == len(dataset):
            return value
    return None


def narrow(dataset: Any, indices: Rows, like: Any) -> Any:
    """Some samples of `dataset`, with the transform of `like`, since an app may give each client its own."""
    if is_table(dataset):
        part = dataset.select(indices, keep_in_memory=True, new_fingerprint="narrowed")
        if is_table(like) and like.format["type"] == "custom":
            part.set_transform(
                like.format["format_kwargs"]["transform"], like.format["columns"], like.format["output_all_columns"]
            )
        return part
    if type(dataset) is TensorDataset:
        return TensorDataset(*(tensor[torch.from_numpy(indices)] for tensor in dataset.tensors))
    root, rows = unwrap(dataset)
    own = unwrap(like)[0]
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
        if name in (*LABEL_NAMES, "data", "samples") and hasattr(value, "__len__") and len(value) == len(whole):
            return [value[row] for row in self.indices] if isinstance(value, list | tuple) else value[self.indices]
        return value
