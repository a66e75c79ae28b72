"""Traces from Flower's objects."""

import numpy as np
from flwr.app import MetricRecord
from flwr.server import History
from flwr.serverapp.strategy import Result

from tracekit_formats import from_history, from_partitioner, from_result


def test_a_history_gives_its_curves_and_none_of_its_strings():
    history = History()
    history.add_loss_centralized(0, 2.0)
    history.add_metrics_centralized(0, {"accuracy": np.float32(0.5), "host": "secret"})
    history.add_loss_distributed(1, 1.5)
    history.add_metrics_distributed_fit(1, {"loss": 1})
    assert [round.metrics.model_dump() for round in from_history(history).rounds] == [
        {"central": {"accuracy": 0.5, "loss": 2.0}, "train": {}, "evaluate": {}},
        {"central": {}, "train": {"loss": 1.0}, "evaluate": {"loss": 1.5}},
    ]


def test_a_result_gives_its_curves():
    result = Result(evaluate_metrics_serverapp={3: MetricRecord({"accuracy": 0.5, "recall": [0.25, 1.0]})})
    (round,) = from_result(result).rounds
    assert (round.round, round.metrics.central) == (3, {"accuracy": 0.5, "recall": [0.25, 1.0]})


def test_a_partitioner_gives_the_counts_of_its_partitions():
    from datasets import Dataset
    from flwr_datasets.partitioner import NaturalIdPartitioner

    partitioner = NaturalIdPartitioner("site")
    partitioner.dataset = Dataset.from_dict({"site": ["a", "b", "a", "a"], "label": [1, 1, 0, 1]})
    assert [client.label_counts for client in from_partitioner(partitioner).clients] == [{"0": 1, "1": 2}, {"1": 1}]
