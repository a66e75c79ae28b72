"""A data set as it is read, and as a model takes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracekit_torch.workload.jobs import Array


class Source(NamedTuple):
    """Samples and labels as a file holds them, under the names of an `.npz` file's arrays."""

    x_train: Array
    y_train: Array
    x_test: Array
    y_test: Array

    @classmethod
    def held_out(cls, samples: Array, labels: Array) -> "Source":
        """For data with no test split: every fifth sample of each class becomes one."""
        order = np.argsort(labels, kind="stable")
        test = np.zeros(len(labels), bool)
        test[order] = (np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])) % 5 == 4
        return cls(samples[~test], labels[~test], samples[test], labels[test])


@dataclass(frozen=True, eq=False)
class Split:
    targets: Array
    """Each sample's class number."""
    take: Callable[[Array], Array]
    """The samples at some indices: (n, 3, 32, 32) for the CNN, (n, features) for the MLP. Pictures are uint8."""
    endless: bool = False
    """Whether indices go on past the end: each further lap has new samples, whose classes are `targets` again."""

    def labels(self, indices: Array) -> Array:
        """The class numbers at some indices."""
        return self.targets[indices % len(self.targets) if self.endless else indices]


@dataclass(frozen=True, eq=False)
class Data:
    name: str
    """The same wherever the data is kept, and never a path."""
    classes: tuple[str, ...]
    train: Split
    test: Split
    central: int
    """How many of the first test samples make up the central test set."""

    @property
    def train_targets(self) -> Array:
        return self.train.targets

    @property
    def test_targets(self) -> Array:
        return self.test.targets

    @cached_property
    def features(self) -> int:
        """Values in one sample."""
        return self.train.take(np.zeros(1, np.int64)).size
