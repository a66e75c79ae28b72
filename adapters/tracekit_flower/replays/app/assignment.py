"""`assignment`: the one line that connects an app to a replay when it has no PyTorch DataLoader.

Apps import this on their nodes, so it must stay light.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError, public
from tracekit.planning.factors import BATCH_SIZE, EPOCHS, Scalar
from tracekit.schema import Phase
from tracekit_flower.replays.app.keys import keys_of

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Work:
    """What a client is to do with this message."""

    batch_size: int | None
    epochs: int | None
    indices: Indices | slice
    """The positions in `labels` of the samples to train on."""
    eval_indices: Indices | slice
    """The positions in `eval_labels` of the samples to evaluate on."""


@public
def assignment(
    context: Any,
    *,
    labels: Any = None,
    eval_labels: Any = None,
    batch_size: int | None = None,
    epochs: int | None = None,
) -> Work:
    """This client's batch size, epochs and samples: the plan's in a replay, and otherwise the app's own.

    Parameters
    ----------
    context
        The `Context` that Flower gave the ClientApp.
    labels, eval_labels
        The label of every training sample, and of every evaluation sample, that the client has loaded. Outside a
        replay the indices select all of them, in order.
    batch_size, epochs
        The values to use outside a replay. By default they come from the usual keys of the run config.

    Examples
    --------
    >>> from types import SimpleNamespace
    >>> work = assignment(SimpleNamespace(run_config={"local-epochs": 2}), labels=[0, 1, 1], batch_size=8)
    >>> work.batch_size, work.epochs, work.indices.tolist()
    (8, 2, [0, 1, 2])
    """
    if not hasattr(context, "run_config"):
        raise TracekitError(f"assignment() takes the Context that Flower gave the ClientApp, not {context!r:.80}.")
    given: dict[Phase, Any] = {"train": labels, "evaluate": eval_labels}
    offers = {phase: values for phase, values in given.items() if values is not None}
    picked: dict[Phase, Indices | slice] = {phase: np.arange(len(values)) for phase, values in offers.items()}
    if runner := current_runner():
        picked.update(runner.pick(offers, explicit=True))
    batch_size = _value(BATCH_SIZE, batch_size, context.run_config)
    epochs = _value(EPOCHS, epochs, context.run_config)
    return Work(batch_size, epochs, picked.get("train", slice(None)), picked.get("evaluate", slice(None)))


def _value(scalar: Scalar, given: int | None, config: Mapping[str, Any]) -> int | None:
    """The replay's value, else the one that the app has `given`, else the one in its run config."""
    value = planned_values().get(scalar.field, given)
    # The app asks for the value, so a key that is the only one of its kind holds it, in whatever table.
    return keys_of(scalar).settled(config, proven=config).value(config) if value is None else value


class AppRunner(Protocol):
    """Whoever is running the app: a replay, or the rehearsal before it."""

    def values(self) -> Mapping[str, Any]:
        """The values that replace the app's own, by their fields in a profile."""

    def pick(self, offers: dict[Phase, Any], explicit: bool) -> dict[Phase, Indices]:
        """Choose among samples with these labels. `explicit` is false when a partitioner asks, and not the app."""


_runners: list[AppRunner] = []


@contextmanager
def run_by(runner: AppRunner) -> Iterator[None]:
    """Inside the block, `assignment` and `TracePartitioner` get their answers from `runner`."""
    _runners.append(runner)
    try:
        yield
    finally:
        _runners.pop()


def current_runner() -> AppRunner | None:
    return _runners[-1] if _runners else None


def planned_values() -> Mapping[str, Any]:
    """The values that a replay sets in this call, by field. There are none outside a replay."""
    runner = current_runner()
    return runner.values() if runner else {}
