"""`assignment`: the one line that connects an app to a replay when it has no PyTorch DataLoader."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError, public
from tracekit.schema import Phase
from tracekit_flower.replays.app.keys import BATCH_SIZE, EPOCHS, Keys

Indices = NDArray[np.int64]
T = TypeVar("T")


@dataclass(frozen=True)
class Work:
    """What a client is to do with this message."""

    batch_size: int | None
    epochs: int | None
    indices: Indices | slice
    """The positions in `labels` of the samples to train on."""
    eval_indices: Indices | slice
    """The positions in `eval_labels` of the samples to evaluate on."""


class Director(Protocol):
    """Whoever is running the app: a replay, or the rehearsal before it."""

    def settings(self) -> tuple[int | None, int | None]:
        """The batch size and the epochs, or None for the app's own."""

    def pick(self, offers: dict[Phase, Any], explicit: bool) -> dict[Phase, Indices]:
        """Choose among samples with these labels. `explicit` is false when a partitioner asks, and not the app."""


_directors: list[Director] = []


@contextmanager
def directed_by(director: Director) -> Iterator[None]:
    _directors.append(director)
    try:
        yield
    finally:
        _directors.pop()


def current_director() -> Director | None:
    return _directors[-1] if _directors else None


def directed_settings(batch_size: T, epochs: T) -> tuple[int | T, int | T]:
    """The replay's batch size and epochs, and these where it sets none."""
    size, passes = director.settings() if (director := current_director()) else (None, None)
    return batch_size if size is None else size, epochs if passes is None else passes


def _own(keys: Keys, config: Mapping[str, Any]) -> int | None:
    """The app asks for the value, so a key that is the only one of its kind holds it, in whatever table."""
    return keys.settled(config, proven=config).value(config)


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
    offers = {role: values for role, values in given.items() if values is not None}
    picked: dict[Phase, Indices | slice] = {role: np.arange(len(values)) for role, values in offers.items()}
    batch_size = _own(BATCH_SIZE, context.run_config) if batch_size is None else batch_size
    epochs = _own(EPOCHS, context.run_config) if epochs is None else epochs
    if director := current_director():
        picked.update(director.pick(offers, explicit=True))
    batch_size, epochs = directed_settings(batch_size, epochs)
    return Work(batch_size, epochs, picked.get("train", slice(None)), picked.get("evaluate", slice(None)))
