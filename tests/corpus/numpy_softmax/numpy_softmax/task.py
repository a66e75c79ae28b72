"""Pure functions over a list of arrays, as one would write for JAX."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
from datasets import Dataset, disable_progress_bars
from flwr_datasets.partitioner import SizePartitioner
from sklearn.datasets import load_digits

disable_progress_bars()
partitioner = None  # Made once in each process.


def init_params():
    return [np.random.default_rng(0).normal(0, 0.01, (64, 10)), np.zeros(10)]


def apply_model(params, x, y):
    """The gradients, loss and accuracy of one batch."""
    logits = x @ params[0] + params[1]
    odds = np.exp(logits - logits.max(1, keepdims=True))
    odds /= odds.sum(1, keepdims=True)
    error = (odds - np.eye(10)[y]) / len(y)
    return [x.T @ error, error.sum(0)], -np.log(odds[np.arange(len(y)), y]).mean(), np.mean(odds.argmax(1) == y)


def run_epoch(params, batches, lr=None):
    """One pass, which learns if it has a rate. Also gives the batches as they were used."""
    scores, seen = [], []
    for batch in batches:
        x, y = batch["image"], batch["label"]
        grads, loss, accuracy = apply_model(params, x, y)
        if lr is not None:
            params = [param - lr * grad for param, grad in zip(params, grads, strict=True)]
        scores.append((loss, accuracy))
        seen.append((x, y))
    loss, accuracy = np.mean(scores, axis=0).tolist()
    return params, {"loss": loss, "accuracy": accuracy}, seen


def to_arrays(rows):
    return {
        "image": [np.reshape(images, (-1, 64)) / 16 for images in rows["image"]],
        "label": [np.array(labels) for labels in rows["label"]],
    }


def load_data(partition_id, batch_size):
    global partitioner
    if partitioner is None:
        digits = load_digits()
        # Roughly in order of label, so that consecutive partitions differ.
        order = np.argsort(digits.target[:640] + np.random.default_rng(2).normal(0, 2, 640))
        partitioner = SizePartitioner([70, 260, 120, 190])
        partitioner.dataset = Dataset.from_dict({"image": digits.images[order], "label": digits.target[order]})
    parts = partitioner.load_partition(partition_id).train_test_split(test_size=0.2, seed=1234)
    train, test = (parts[name].batch(batch_size, drop_last_batch=True) for name in ("train", "test"))
    return train.with_transform(to_arrays), test.with_transform(to_arrays)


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
