"""Traces from objects that a Flower run leaves in Python. Flower itself is not imported."""

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tracekit.errors import TracekitError, public
from tracekit.format import from_document
from tracekit.format.trace import Trace
from tracekit_formats.label_counts import client_with, counted_labels


@public
def from_history(history: Any) -> Trace:
    """The curves in the `History` of `start_server` or `start_simulation`."""
    _require(history, "losses_centralized", "from_history() takes a Flower History")
    groups = {
        "central": {**history.metrics_centralized, "loss": history.losses_centralized},
        "train": history.metrics_distributed_fit,
        "evaluate": {**history.metrics_distributed, "loss": history.losses_distributed},
    }
    return _from_points(
        (number, group, name, value)
        for group, metrics in groups.items()
        for name, points in metrics.items()
        for number, value in points
    )


@public
def from_result(result: Any) -> Trace:
    """The curves in the `Result` of a strategy's `start`."""
    _require(result, "evaluate_metrics_serverapp", "from_result() takes the Result of a Flower strategy")
    groups: dict[str, Mapping[int, Mapping[str, Any]]] = {
        "central": result.evaluate_metrics_serverapp,
        "train": result.train_metrics_clientapp,
        "evaluate": result.evaluate_metrics_clientapp,
    }
    return _from_points(
        (number, group, name, value)
        for group, rounds in groups.items()
        for number, metrics in rounds.items()
        for name, value in metrics.items()
    )


def _from_points(points: Iterable[tuple[int, str, str, Any]]) -> Trace:
    rounds: dict[int, dict[str, dict[str, Any]]] = {}
    for number, group, name, value in points:
        values = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        if values.dtype.kind in "biuf" and values.ndim <= 1:
            rounds.setdefault(int(number), {}).setdefault(group, {})[name] = values.astype(float).tolist()
    return from_document({"clients": [], "rounds": [{"round": n, "metrics": rounds[n]} for n in sorted(rounds)]})


@public
def from_partitioner(partitioner: Any, label_column: str = "label") -> Trace:
    """The fleet of a Flower Datasets partitioner that has its data set. Each partition's number is its id."""
    _require(partitioner, "is_dataset_assigned", "from_partitioner() takes a partitioner of Flower Datasets")
    if not partitioner.is_dataset_assigned():
        raise TracekitError("The partitioner has no data set yet. Set its `dataset`, or load one partition first.")
    if label_column not in (columns := partitioner.dataset.column_names):
        raise TracekitError(f"The data set has no column {label_column!r}. Pass label_column: {', '.join(columns)}.")
    clients = []
    for number in range(partitioner.num_partitions):
        partition = partitioner.load_partition(number).select_columns([label_column])
        counts = counted_labels(partition.with_format("arrow")[:][label_column].to_pylist())
        if counts is None:
            raise TracekitError(f"The column {label_column!r} does not hold classes. Pass another as label_column.")
        clients.append(client_with(str(number), counts))
    return from_document({"clients": clients})


def _require(value: Any, attribute: str, wanted: str) -> None:
    if not hasattr(value, attribute) or isinstance(value, type):
        raise TracekitError(f"{wanted}, not {reprlib.repr(value)}.")
