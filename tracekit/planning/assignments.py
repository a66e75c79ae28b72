"""What a plan asks of one client in one round, and how that becomes sample indices on the client."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.planning.limits import MAX_CLIENT_SAMPLES, check_size
from tracekit.schema import Phase, Status
from tracekit.seeds import derive_seed

# For each class of the data set: where the client's run starts in that class's shuffled samples, and its length.
# Runs wrap around, so a class that runs out is used again evenly, and within one client only when unavoidable.
Share = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class Assignment:
    """One client's work in one round. It is small, and plain enough to travel as JSON inside a message."""

    id: str
    index: int
    round: int
    seed: int
    """The replay's seed, the same for every client."""
    values: Mapping[str, Any]
    """The scalar factors' values by field. That of a relative factor is a multiple, and is there only if it is on.

    With them are the client's `optimizer` and `accumulation`, where the plan has them.
    """
    train: Share
    evaluate: Share
    steps: int | None = None
    """How many batches to train on, if that takes the place of the epochs."""
    batches: int | None = None
    """The batches in a recorded pass, if the batch size may be only their mean size, as under Opacus."""

    def __getattr__(self, field: str) -> Any:
        """A scalar factor's value, as in `assignment.epochs`."""
        if field not in vars(self).get("values", ()):
            raise AttributeError(field)
        return self.values[field]

    def samples(self, phase: Phase) -> int:
        """How many samples the client trains on, or evaluates on."""
        return sum(count for _, count in getattr(self, phase).values())


class Turn(NamedTuple):
    """A client that is picked for one phase of a round, and how that is to end."""

    client: int
    status: Status = "ok"
    simulated_seconds: float | None = None


class SamplePool:
    """One split of a data set, shuffled class by class. `targets` are positions in `classes`.

    An `endless` split has new samples in each lap past its end, so a run that wraps around goes on into the next lap.
    """

    def __init__(self, targets: NDArray[Any], classes: Sequence[str], seed: int, endless: bool = False) -> None:
        self._lap = len(targets) if endless else 0
        order = np.random.default_rng(derive_seed(seed, "samples")).permutation(len(targets))
        order = order[np.argsort(targets[order], kind="stable")]
        ends = np.cumsum(np.bincount(targets, minlength=len(classes)))
        self._samples = dict(zip(classes, np.split(order, ends[:-1]), strict=True))

    def indices(self, share: Share) -> NDArray[np.int64]:
        """The samples of `share`, in rising order."""
        size = sum(count for _, count in share.values())
        check_size("A client would hold {} samples", size, MAX_CLIENT_SAMPLES, "Lower --scale.")
        runs = [np.zeros(0, np.int64)]
        for name, (start, count) in share.items():
            samples = self._samples.get(name, runs[0])
            if count and not len(samples):
                raise TracekitError(f"The data set has no samples of class {name!r}, but the plan needs {count}.")
            laps, places = np.divmod(start + np.arange(count), max(len(samples), 1))
            runs.append(samples[places] + laps * self._lap)
        return np.sort(np.concatenate(runs))
