"""What goes into training and evaluation, and what comes out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from numpy.typing import NDArray

from tracekit.errors import TracekitError

Array = NDArray[Any]
Weights = dict[str, Array]
MODELS = ("cnn", "mlp")
DATA_NAMES = ("cifar10", "cifar100", "fashion-mnist", "mnist", "synthetic")


@dataclass(frozen=True)
class Setup:
    """The data, model and device of a run."""

    data: str
    model: str
    device: str = "cpu"
    synthetic: tuple[tuple[str, int, int], ...] = ()
    """For `synthetic` data: each class's name, and its least numbers of training and test samples."""

    def __post_init__(self) -> None:
        if self.model not in MODELS:
            raise TracekitError(f"There is no model {self.model!r}. Use --model {' or '.join(MODELS)}.")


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

    def __post_init__(self) -> None:
        if self.batch_size < 1 or self.epochs < 0:
            raise TracekitError(
                f"Cannot train {self.epochs} epochs at batch size {self.batch_size}: "
                "the batch size must be at least 1 and the epochs at least 0."
            )


@dataclass(frozen=True, eq=False)
class Outcome:
    weights: Weights
    loss: float
    """Mean cross-entropy over the samples of every step, without the proximal term. NaN when there was no step."""
    steps: int
    seconds: float
    batch_size: int
    epochs: int
    class_counts: Array
    """Samples of each class in one epoch."""


class Score(NamedTuple):
    """Accuracy (a fraction) and mean cross-entropy, both NaN for no samples, and the samples of each class."""

    accuracy: float
    loss: float
    class_counts: Array
