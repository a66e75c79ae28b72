"""What goes into training and what comes out, with the batches and the update rule that every trainer follows."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracekit.errors import TracekitError
from tracekit.seeds import derive_seed
from tracekit_torch.workload.samples import SIDE, Array

Weights = dict[str, Array]
MODELS = ("cnn", "mlp")
DATA_NAMES = ("cifar10", "cifar100", "fashion-mnist", "mnist", "synthetic")

MARGIN = 4
"""Pixels of reflected border, within which a picture is cropped back to its size."""
REFLECTED = np.pad(np.arange(SIDE), MARGIN, "reflect")
"""For each row or column of a picture with its border, the picture's own."""
_SPANS = np.lib.stride_tricks.sliding_window_view(REFLECTED, SIDE)
CROPS = np.stack([_SPANS, _SPANS[:, ::-1]], axis=1)
"""The rows or columns of a crop, by its first edge and whether it is flipped."""


@dataclass(frozen=True)
class Setup:
    """The data, model and device of a run. `data` becomes one of `DATA_NAMES` or, if it exists, an absolute path."""

    data: str
    model: str
    device: str = "cpu"
    synthetic: tuple[tuple[str, int, int], ...] = ()
    """For `synthetic` data: each class's name, and its least numbers of training and test samples."""

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise TracekitError(f"There is no model {self.model!r}. Use --model {' or '.join(MODELS)}.")
        object.__setattr__(self, "data", _resolved(os.fspath(self.data)))

    @cached_property
    def changed_at(self) -> int:
        """When the data's files last changed. Workers outlive a replay, and must not train on what they read before."""
        path = Path(self.data)
        files = [path, *path.rglob("*")] if path.is_absolute() else []
        return max((file.stat().st_ctime_ns for file in files if os.path.exists(file)), default=0)  # noqa: PTH110


def _resolved(data: str) -> str:
    spelling = re.sub("[-_ ]", "", data.lower())
    names = {name.replace("-", ""): name for name in DATA_NAMES}
    if data in DATA_NAMES:
        return data
    path = Path(os.path.expanduser(data))  # noqa: PTH111  (pathlib's raises on an unknown user)
    # Absolute, because a deployment's processes have working directories of their own.
    return str(path.absolute()) if data and os.path.exists(path) else names.get(spelling, data)  # noqa: PTH110


@dataclass(frozen=True, eq=False)
class Job:
    """One client's local training in one round. `indices` point into the training split, and may repeat."""

    weights: Mapping[str, Array]
    indices: Array
    batch_size: int
    epochs: int
    seed: int
    learning_rate: float = 0.001
    momentum: float = 0.9
    proximal_mu: float = 0.0
    steps: int | None = None
    """If it is given, training takes that many steps, however many epochs they come to."""

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.epochs < 0:
            raise TracekitError(
                f"Cannot train {self.epochs} epochs at batch size {self.batch_size}: "
                "the batch size must be at least 1 and the epochs at least 0."
            )
        object.__setattr__(self, "indices", np.asarray(self.indices, np.int64))


def batches(job: Job, augmented: bool) -> Iterator[tuple[Array, Array | None]]:
    """Each step's positions in `job.indices`, and for each of them the crop's (top, left, flipped) if `augmented`.

    Every epoch is shuffled anew and ends in a smaller batch if samples are left, as with a default DataLoader.
    """
    random = np.random.default_rng(derive_seed(job.seed, "batches"))
    volume, size = len(job.indices), job.batch_size
    left = count_steps(job)
    while left > 0:
        order = random.permutation(volume)
        crops = random.integers((2 * MARGIN + 1, 2 * MARGIN + 1, 2), size=(volume, 3)) if augmented else None
        starts = range(0, volume, size)[:left]
        left -= len(starts)
        for start in starts:
            yield order[start : start + size], None if crops is None else crops[start : start + size]


def count_steps(job: Job) -> int:
    if job.steps is not None and len(job.indices):
        return job.steps
    return job.epochs * -(-len(job.indices) // job.batch_size)


@dataclass
class Sgd:
    """`torch.optim.SGD` with momentum, on the loss plus FedProx's mu/2 |w - sent|^2.

    It works in place on one client's flat numpy arrays, or on tensors with a row for each client.
    """

    weights: Any
    sent: Any
    velocity: Any
    learning_rate: Any
    momentum: Any
    proximal_mu: Any | None
    steps: Any = 0
    """How many were taken. A tensor here goes on counting inside a CUDA graph."""

    def step(self, gradient: Any) -> None:
        """Update the weights. `gradient` may be changed."""
        if self.proximal_mu is not None:
            gradient += self.proximal_mu * (self.weights - self.sent)
        self.velocity *= self.momentum
        self.velocity += gradient
        self.weights -= self.learning_rate * self.velocity
        self.steps += 1


class Tally(NamedTuple):
    """What one client's training consumed, counted where its batches met the loss and the optimizer."""

    steps: int
    largest_batch: int
    visits: Array
    """How often each of the job's samples was in a batch."""
    classes: Array
    """Samples of each class, over all steps."""
    loss: float
    """The sum over the samples of all steps."""


@dataclass(frozen=True, eq=False)
class JobOutcome:
    """A job's result. Its values are counted, so they differ from the job's if the trainer did not obey."""

    weights: Weights
    loss: float
    """Mean cross-entropy over the samples of every step, without the proximal term. NaN when there was no step."""
    steps: int
    seconds: float
    batch_size: int
    """The largest batch. Sizes that hold all the samples cannot be told apart, so of those it is the job's."""
    epochs: int
    """The most times that one sample was used. With no samples, the job's."""
    class_counts: Array
    """Samples of each class in one epoch: those of its batches. With no batch, or with `steps`, the client's."""

    @classmethod
    def of(cls, job: Job, weights: Weights, seconds: float, tally: Tally, held: Array) -> "JobOutcome":
        """The outcome that `tally` shows. `held` has the class of each of the job's samples."""
        consumed = int(tally.classes.sum())
        if not consumed:
            counts = np.bincount(held, minlength=len(tally.classes))
            return cls(weights, math.nan, tally.steps, seconds, job.batch_size, 0 if len(held) else job.epochs, counts)
        epochs, size = int(tally.visits.max()), tally.largest_batch
        if size == len(held):
            size = max(size, job.batch_size)
        counts = tally.classes // epochs
        # The last epoch may be cut short. Then the batches must have had the classes of the samples that were visited.
        if job.steps is not None and np.array_equal(np.bincount(held, tally.visits, len(counts)), tally.classes):
            counts = np.bincount(held, minlength=len(counts))
        return cls(weights, tally.loss / consumed, tally.steps, seconds, size, epochs, counts)


class Score(NamedTuple):
    """Accuracy (a fraction) and mean cross-entropy, both NaN for no samples, and the samples of each class."""

    accuracy: float
    loss: float
    class_counts: Array
