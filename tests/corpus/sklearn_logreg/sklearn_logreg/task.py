"""Logistic regression on a FederatedDataset that is read from a local CSV file."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import DirichletPartitioner
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

DATA_DIR = Path(tempfile.gettempdir()) / "sklearn-logreg-digits"
CLASSES = np.arange(4)
FEATURES = [f"pixel_{row}_{column}" for row in range(8) for column in range(8)]
fds = None  # Made once in each process.


def make_model(config, arrays=None):
    model = LogisticRegression(C=config["inverse-regularization"], max_iter=config["local-epochs"], warm_start=True)
    model.classes_ = CLASSES
    model.coef_, model.intercept_ = arrays or (np.zeros((len(CLASSES), len(FEATURES))), np.zeros(len(CLASSES)))
    return model


def get_params(model):
    return [model.coef_, model.intercept_]


def export_digits():
    table = load_digits(n_class=len(CLASSES), as_frame=True).frame.rename(columns={"target": "digit"})
    DATA_DIR.mkdir(exist_ok=True)
    draft = DATA_DIR / f".{os.getpid()}"  # Several nodes may get here at once.
    table.to_csv(draft, index=False)
    draft.replace(DATA_DIR / "train.csv")


def load_data(partition_id, num_partitions):
    global fds
    if fds is None:
        if not (DATA_DIR / "train.csv").exists():
            export_digits()
        # A warm start needs every class on every node, so the skew is mild.
        partitioner = DirichletPartitioner(num_partitions, "digit", alpha=2.0, min_partition_size=40, seed=42)
        fds = FederatedDataset(dataset=str(DATA_DIR), partitioners={"train": partitioner})
    frame = fds.load_partition(partition_id, "train").with_format("pandas")[:]
    x, y = frame[FEATURES].to_numpy() / 16, frame["digit"].to_numpy()
    cut = int(0.8 * len(x))
    return x[:cut], y[:cut], x[cut:], y[cut:]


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
