"""Training a round's clients and scoring a model, on the CPU or a GPU. Only a GPU makes it import torch."""

import ctypes
import math
import re
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.workload.cpu import Network, cross_entropy, kernel_settings
from tracekit_torch.workload.data import load_data
from tracekit_torch.workload.jobs import Job, JobOutcome, Score, Setup, Sgd, Tally, batches
from tracekit_torch.workload.samples import Array

_MOST_VALUES_HELD = 2**25
"""A client with more is read a batch at a time, so that its size does not decide a worker's memory."""
_FLUSH_STEPS = 128
_NEGLIGIBLE = 1e-25
_SCORING_BATCH = {"cnn": 32, "mlp": 512}


def train(setup: Setup, jobs: Sequence[Job]) -> list[JobOutcome]:
    """Each job's outcome. On the CPU it is the same to the bit whatever other jobs share the call."""
    check_device(setup.device)
    if setup.device != "cpu":
        from tracekit_torch.workload.gpu import train_together

        return train_together(setup, jobs)
    with kernel_settings():
        return [_train_alone(setup, job) for job in jobs]


def _train_alone(setup: Setup, job: Job) -> JobOutcome:
    data = load_data(setup)
    started = time.perf_counter()
    network = Network(setup, job.weights)
    targets = data.train.labels(job.indices)
    fits = len(job.indices) * data.features <= _MOST_VALUES_HELD
    prepared = network.prepare(data.train.take(job.indices)) if fits else None
    weights, gradient = network.parameters.flat, network.gradient.flat
    learning_rate, momentum = np.array(job.learning_rate, np.float32), np.array(job.momentum, np.float32)
    sgd = Sgd(weights, weights.copy(), np.zeros_like(weights), learning_rate, momentum, job.proximal_mu or None)
    visits, classes = np.zeros(len(targets), np.int64), np.zeros(len(data.classes), np.int64)
    largest, loss = 0, 0.0
    schedule = batches(job, setup.model == "cnn")
    # Counting a stretch of steps at once costs next to nothing, and keeps memory from growing with the epochs.
    while stretch := list(islice(schedule, _FLUSH_STEPS)):
        used, labels, losses = [], [], []
        for rows, crops in stretch:
            own = targets[rows]
            if prepared is None:
                batch = network.prepare(data.train.take(job.indices[rows]))
                each = network.backward(batch, np.arange(len(rows)), crops, own)
            else:
                each = network.backward(prepared, rows, crops, own)
            sgd.step(gradient)
            # Only a sample that has a loss was trained on.
            used.append(rows[: len(each)])
            labels.append(own[: len(each)])
            losses.append(each)
        np.add.at(visits, np.concatenate(used), 1)
        classes += np.bincount(np.concatenate(labels), minlength=len(classes))
        largest = max(largest, *map(len, losses))
        loss += float(np.concatenate(losses).sum(dtype=np.float64))
        if len(stretch) == _FLUSH_STEPS:
            # A dead unit's momentum decays into denormal numbers, on which many processors are very slow.
            sgd.velocity[np.abs(sgd.velocity) < _NEGLIGIBLE] = 0
    tally = Tally(sgd.steps, largest, visits, classes, loss)
    return JobOutcome.of(job, network.parameters.weights(), time.perf_counter() - started, tally, targets)


def evaluate(setup: Setup, weights: Mapping[str, Array], indices: Array | None = None, threads: int = 1) -> Score:
    """Score `weights` on these test samples, or on the central test set. `threads` changes only the speed."""
    check_device(setup.device)
    data = load_data(setup)
    indices = np.arange(data.central) if indices is None else np.asarray(indices, np.int64)
    if not len(indices):
        return Score(math.nan, math.nan, np.zeros(len(data.classes), np.int64))
    if setup.device == "cpu":
        # Threads share out whole batches, so each sample meets the same arithmetic however many there are.
        starts = np.arange(0, len(indices), _SCORING_BATCH[setup.model])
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
            batch = indices[start : start + _SCORING_BATCH[setup.model]]
            logits, targets = network.forward(network.prepare(test.take(batch))), test.labels(batch)
            right = logits.argmax(0) == targets
            scores.append(np.stack([right, cross_entropy(logits, targets), targets], dtype=np.float32))
    return np.hstack(scores)


def default_device() -> str:
    """`cuda` when PyTorch can use a GPU, else `cpu`."""
    return "cuda" if _gpus() else "cpu"


def check_device(device: str) -> None:
    """Refuse a device that is unknown, or that this machine lacks."""
    if device == "cpu":
        return
    named = re.fullmatch(r"cuda(?::([0-9]+))?", device)
    if not named:
        raise TracekitError(f"There is no device {device!r}. Use --device cpu, cuda or cuda:N.")
    if int(named[1] or 0) >= _gpus():
        raise TracekitError(f"Cannot use --device {device}: PyTorch finds {_gpus()} CUDA GPUs here. Use --device cpu.")


def _gpus() -> int:
    # Looking for the driver first spares a machine without one the seconds that importing torch takes.
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0
