"""Accuracy and loss on the test split."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tracekit_torch.workload.data.loading import load_data
from tracekit_torch.workload.devices import check_device
from tracekit_torch.workload.jobs import Array, Score, Setup
from tracekit_torch.workload.kernels.dense import cross_entropy
from tracekit_torch.workload.kernels.network import Network
from tracekit_torch.workload.kernels.settings import kernel_settings

_BATCH = {"cnn": 32, "mlp": 512}


def evaluate(setup: Setup, weights: Mapping[str, Array], indices: Array | None = None, threads: int = 1) -> Score:
    """Score `weights` on these test samples, or on the central test set. `threads` changes only the speed."""
    check_device(setup.device)
    data = load_data(setup)
    indices = np.arange(data.central) if indices is None else np.asarray(indices, np.int64)
    if not len(indices):
        return Score(math.nan, math.nan, np.zeros(len(data.classes), np.int64))
    if setup.device == "cpu":
        # Threads share out whole batches, so each sample meets the same arithmetic however many there are.
        starts = np.arange(0, len(indices), _BATCH[setup.model])
        shares = np.array_split(starts, min(max(threads, 1), len(starts)))
        with ThreadPoolExecutor(len(shares)) as pool:
            scores = np.hstack(list(pool.map(partial(_score, setup, weights, indices), shares)))
    else:
        from tracekit_torch.workload.modules import score_with_module

        scores = score_with_module(setup, weights, indices)
    accuracy, loss = scores[:2].mean(axis=1, dtype=np.float64)
    counts = np.bincount(scores[2].astype(np.int64), minlength=len(data.classes))
    return Score(float(accuracy), float(loss), counts)


def _score(setup: Setup, weights: Mapping[str, Array], indices: Array, starts: Array) -> Array:
    """Three rows: whether each sample was told right, its loss, and the class that it was scored against."""
    test, network = load_data(setup).test, Network(setup, weights)
    scores = []
    with kernel_settings():
        for start in starts:
            batch = indices[start : start + _BATCH[setup.model]]
            logits, targets = network.forward(network.prepare(test.take(batch))), test.labels(batch)
            scores.append(
                np.stack([logits.argmax(0) == targets, cross_entropy(logits, targets), targets], dtype=np.float32)
            )
    return np.hstack(scores)
