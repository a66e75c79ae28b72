"""A Keras model and its data as arrays."""

import json
import os
from collections import Counter
from pathlib import Path

import numpy as np
from datasets import Dataset
from flwr_datasets.partitioner import DirichletPartitioner
from sklearn.datasets import load_digits

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras

partitioner = None  # Made once in each process.


def load_model(learning_rate=0.001):
    inputs = keras.Input((8, 8, 1))
    hidden = keras.layers.Flatten()(keras.layers.Conv2D(8, 3, activation="relu")(inputs))
    model = keras.Model(inputs, keras.layers.Dense(10, activation="softmax")(keras.layers.Dropout(0.2)(hidden)))
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def load_data(partition_id, num_partitions):
    global partitioner
    if partitioner is None:
        digits = load_digits()
        partitioner = DirichletPartitioner(num_partitions, "label", alpha=0.5, min_partition_size=40, seed=5)
        partitioner.dataset = Dataset.from_dict({"img": digits.images[:640, ..., None], "label": digits.target[:640]})
    parts = partitioner.load_partition(partition_id).train_test_split(test_size=0.2)
    parts.set_format("numpy")
    train, test = parts["train"][:], parts["test"][:]
    return train["img"] / 16.0, train["label"], test["img"] / 16.0, test["label"]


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
