"""Breast-cancer records, partitioned by hospital, as DMatrix."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import xgboost as xgb
from datasets import Dataset
from flwr.common.config import unflatten_dict
from flwr_datasets.partitioner import NaturalIdPartitioner
from sklearn.datasets import load_breast_cancer

REFERRALS = [[0.1, 0.2, 0.45, 0.25], [0.55, 0.3, 0.1, 0.05]]  # The odds of each hospital, by diagnosis.
partitioner = None  # Made once in each process.


def booster_params(run_config):
    return {key.replace("-", "_"): value for key, value in unflatten_dict(run_config)["params"].items()}


def to_dmatrix(part):
    columns = part[:]
    return xgb.DMatrix(columns["inputs"], label=columns["label"])


def load_data(partition_id):
    global partitioner
    if partitioner is None:
        x, y = load_breast_cancer(return_X_y=True)
        rng = np.random.default_rng(1)
        hospitals = ["ABCD"[rng.choice(4, p=REFERRALS[label])] for label in y]
        partitioner = NaturalIdPartitioner(partition_by="hospital")
        partitioner.dataset = Dataset.from_dict({"inputs": x, "label": y, "hospital": hospitals})
    partition = partitioner.load_partition(partition_id)
    partition.set_format("numpy")
    parts = partition.train_test_split(test_size=0.2, seed=42)
    return to_dmatrix(parts["train"]), to_dmatrix(parts["test"])


def record(context, phase, server_round, x, y, batch_size=None, epochs=None, steps=None, lr=None):
    """Append what this turn was really given to the run's log."""
    line = {
        "phase": phase,
        "partition": context.node_config["partition-id"],
        "round": server_round,
        "samples": len(y),
        "labels": dict(sorted(Counter(int(label) for label in y).items())),
        "batch_size": batch_size,
        "epochs": epochs,
        "steps": steps,
        "lr": lr,
        "input_mean": float(np.mean(x, dtype=np.float64)),
    }
    with Path(context.run_config.get("log", "log.jsonl")).open("a") as file:
        file.write(json.dumps(line) + "\n")
