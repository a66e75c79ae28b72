"""Local training of a round's clients."""

import time
from collections.abc import Sequence
from itertools import islice

import numpy as np

from tracekit_torch.workload.batches import batches
from tracekit_torch.workload.data.loading import load_data
from tracekit_torch.workload.devices import check_device
from tracekit_torch.workload.jobs import Job, Outcome, Setup, Tally
from tracekit_torch.workload.kernels.network import Network
from tracekit_torch.workload.kernels.settings import kernel_settings
from tracekit_torch.workload.optimizer import Sgd

_MOST_VALUES_HELD = 2**25
"""A client with more is read a batch at a time, so that its size does not decide a worker's memory."""
_FLUSH_STEPS = 128
_NEGLIGIBLE = 1e-25


def train(setup: Setup, jobs: Sequence[Job]) -> list[Outcome]:
    """Each job's outcome. On the CPU it is the same to the bit whatever other jobs share the call."""
    check_device(setup.device)
    if setup.device != "cpu":
        from tracekit_torch.workload.cohorts import train_together

        return train_together(setup, jobs)
    with kernel_settings():
        return [_train_alone(setup, job) for job in jobs]


def _train_alone(setup: Setup, job: Job) -> Outcome:
    data = load_data(setup)
    started = time.perf_counter()
    network = Network(setup, job.weights)
    targets, fits = data.train.labels(job.indices), len(job.indices) * data.features <= _MOST_VALUES_HELD
    prepared = network.prepare(data.train.take(job.indices)) if fits else None
    weights, gradient = network.parameters.flat, network.gradient.flat
    learning_rate, momentum = np.array(job.learning_rate, np.float32), np.array(job.momentum, np.float32)
    sgd = Sgd(weights, weights.copy(), np.zeros_like(weights), learning_rate, momentum, job.proximal_mu or None)
    visits, classes = np.zeros(len(targets), np.int64), np.zeros(len(data.classes), np.int64)
    schedule, largest, loss = batches(job, setup.model == "cnn"), 0, 0.0
    # Counting a stretch of steps at once costs next to nothing, and keeps memory from growing with the epochs.
    while stretch := list(islice(schedule, _FLUSH_STEPS)):
        used, labels, losses = [], [], []
        for rows, crops in stretch:
            batch, places, own = prepared, rows, targets[rows]
            if batch is None:
                batch, places = network.prepare(data.train.take(job.indices[rows])), np.arange(len(rows))
            each = network.backward(batch, places, crops, own)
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
    return Outcome.of(job, network.parameters.weights(), time.perf_counter() - started, tally, targets)
