"""Local training: SGD with momentum, and FedProx's pull towards the weights that a client was sent."""

import math
import time
from collections.abc import Sequence

import numpy as np

from tracekit_torch.batches import batches
from tracekit_torch.data.loading import load_data
from tracekit_torch.devices import check_device
from tracekit_torch.jobs import Job, Outcome, Setup
from tracekit_torch.kernels.network import Network
from tracekit_torch.threads import one_thread


def train(setup: Setup, jobs: Sequence[Job]) -> list[Outcome]:
    """Each job's outcome. On the CPU it is the same to the bit whatever other jobs share the call."""
    check_device(setup.device)
    with one_thread(), np.errstate(all="ignore"):
        return [_train_alone(setup, job) for job in jobs]


def _train_alone(setup: Setup, job: Job) -> Outcome:
    data = load_data(setup)
    started = time.perf_counter()
    network = Network(setup, job.weights)
    indices = np.asarray(job.indices, np.int64)
    prepared, targets = network.prepare(data.train.take(indices)), data.train.targets[indices]
    weights, gradient = network.parameters.flat, network.gradient.flat
    anchor, velocity = weights.copy(), np.zeros_like(weights)
    losses, seen = [], []
    for rows, crops in batches(job, setup.model == "cnn"):
        seen.append(targets.take(rows))
        losses.append(network.backward(prepared, rows, crops, seen[-1]))
        if job.proximal_mu:
            gradient += job.proximal_mu * (weights - anchor)
        velocity *= job.momentum
        velocity += gradient
        weights -= job.learning_rate * velocity
    counts = np.bincount(np.concatenate(seen) if seen else targets, minlength=len(data.classes)) // max(job.epochs, 1)
    loss = float(np.concatenate(losses).mean(dtype=np.float64)) if losses else math.nan
    seconds = time.perf_counter() - started
    return Outcome(network.parameters.weights(), loss, len(seen), seconds, job.batch_size, job.epochs, counts)
