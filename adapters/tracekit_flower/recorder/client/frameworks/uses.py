"""One call of a framework in common terms, and the way from a framework's hook to those who listen."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Kind = Literal["fit", "batch", "score", "predict", "metric"]


@dataclass
class Use:
    """A model's use of some samples.

    A `fit` trains on all of a client's samples, and a `batch` on some. A `score` evaluates on samples with their
    targets, a `predict` has only the inputs, and a `metric` only the targets.
    """

    kind: Kind
    model: Any
    size: int | None
    targets: NDArray[Any] | None = None
    classifies: bool = False
    """Whether the targets are those of a classifier or a classification loss. No others may be counted."""
    values: dict[str, Any] = field(default_factory=dict)
    """The settings of a training, by their fields in a profile."""
    steps: int | None = None
    rows: list[int] | None = None
    """For a batch, a hash of each sample. A fit has them under `hashing`."""
    blank: bool = False
    """Whether the inputs are one number throughout, as those that only give a model its shape."""
    partial: bool = False
    """Whether there may be more samples than these."""
    may_stop: bool = False
    """Whether the framework was told to stop early, when the model no longer gets better."""
    asked_epochs: int | None = None
    """The epochs that the app passed to a fit whose epochs a replay can replace."""
    held_out: float = 0.0
    """The share at the end of the given samples that the framework set aside, and that `size` leaves out."""
    source: Any = None
    """The framework's own object that holds the samples, if it has one."""
    wraps_pytorch: bool = False
    """Whether any DataLoader that ran meanwhile did so for this call."""


listeners: ContextVar[tuple[list[Use], ...]] = ContextVar("tracekit_listeners", default=())
"""The lists that take this thread's uses. There are none inside a framework's own call."""
overrides: ContextVar[Mapping[str, int] | None] = ContextVar("tracekit_overrides", default=None)
"""What a replay puts in the place of a training call's `batch_size` and `epochs`."""
hashing: ContextVar[bool] = ContextVar("tracekit_hashing", default=False)
"""Whether a fit's inputs are to be hashed, for a rehearsal that compares them."""


def note(use: Use) -> None:
    for uses in listeners.get():
        uses.append(use)


@contextmanager
def holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def size_of(inputs: Any) -> int | None:
    """The number of samples in an array, a table or a list."""
    shape = getattr(inputs, "shape", None)
    if shape:
        return int(shape[0])
    return len(inputs) if hasattr(inputs, "__len__") else None


def as_array(values: Any) -> NDArray[Any] | None:
    """A copy, since an app may fill its array again."""
    if values is None:
        return None
    return np.array(values.tolist() if hasattr(values, "detach") else values)


def is_blank(inputs: Any) -> bool:
    if not isinstance(inputs, np.ndarray) or not inputs.size:
        return False
    first = inputs.flat[0]
    return bool((inputs[0] == first).all() and (inputs == first).all())


def row_hashes(inputs: Any) -> list[int]:
    """For each sample, a number by which it is known again in another batch."""
    if hasattr(inputs, "tocsr"):
        matrix = inputs.tocsr()
        bounds = map(slice, matrix.indptr[:-1], matrix.indptr[1:])
        return [hash((matrix.indices[row].tobytes(), matrix.data[row].tobytes())) for row in bounds]
    array = np.asarray(inputs.detach().cpu() if hasattr(inputs, "detach") else inputs)
    if array.dtype == object:
        return [hash(repr(row)) for row in array.tolist()]
    return [hash(row.tobytes()) for row in array]


def from_float32(value: Any) -> float:
    """The number that the app wrote, without the digits that a float32 adds."""
    return float(str(np.float32(value)))
