"""Many clients trained as one batched model, since one of these models is far too small to fill a GPU.

Clients step together, longest first, and each leaves the cohort after its own last step. Batches are padded to the
widest, and a padding sample has no weight in the loss, so every client keeps its exact batch size and epochs.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from tracekit_torch.workload.data import load_data
from tracekit_torch.workload.jobs import CROPS, Job, JobOutcome, Setup, Sgd, Tally, Weights, batches, count_steps
from tracekit_torch.workload.modules import as_floats, build_module, exclusive_fp32
from tracekit_torch.workload.samples import Array

_MOST_CLIENTS = 64
_MOST_SAMPLES_A_STEP = 8192
_MOST_SAMPLES_A_TIMETABLE = 2**23
_WARM_UP_STEPS = 3
_WORTH_A_GRAPH = 12


def train_together(setup: Setup, jobs: Sequence[Job]) -> list[JobOutcome]:
    """Each job's outcome. Its seconds are its share of the cohort's, by the samples that it trained on."""
    order = sorted(range(len(jobs)), key=lambda number: -count_steps(jobs[number]))
    size = min(max(_MOST_SAMPLES_A_STEP // _widest(jobs), 1), _MOST_CLIENTS)
    outcomes: dict[int, JobOutcome] = {}
    with exclusive_fp32(), torch.enable_grad():
        for start in range(0, len(order), size):
            numbers = order[start : start + size]
            outcomes.update(zip(numbers, _Cohort(setup, [jobs[number] for number in numbers]).train(), strict=True))
    return [outcomes[number] for number in range(len(jobs))]


def _widest(jobs: Sequence[Job]) -> int:
    return max([1, *(min(job.batch_size, len(job.indices)) for job in jobs)])


class _Cohort:
    """Jobs in order of falling steps, so that those still at work are always the first few."""

    def __init__(self, setup: Setup, jobs: Sequence[Job]) -> None:
        data = load_data(setup)
        self._started = time.perf_counter()
        self._jobs, self._device, self._augmented = jobs, torch.device(setup.device), setup.model == "cnn"
        self._module = build_module(setup, jobs[0].weights)
        self._shapes = {name: value.shape for name, value in self._module.state_dict().items()}
        indices = np.concatenate([job.indices for job in jobs])
        self._offsets = np.cumsum([0, *(len(job.indices) for job in jobs)])
        self._labels = data.train.labels(indices)
        self._samples, self._targets = self._tensor(data.train.take(indices)), self._tensor(self._labels)
        self._crops = self._tensor(CROPS)
        flat = [np.concatenate([job.weights[name].ravel() for name in self._shapes], dtype=np.float32) for job in jobs]
        self._sent = self._tensor(np.stack(flat))
        self._weights, self._velocity = self._sent.clone(), torch.zeros_like(self._sent)
        self._losses = self._tensor(np.zeros(len(jobs)))
        self._steps = self._tensor(np.zeros(len(jobs), np.int64))
        self._largest = self._tensor(np.zeros(len(jobs), np.int64))
        self._visits = self._tensor(np.zeros(len(indices), np.int64))
        self._seen = self._tensor(np.zeros((len(jobs), len(data.classes)), np.int64))
        self._schedules = [batches(job, self._augmented) for job in jobs]

    def train(self) -> Iterator[JobOutcome]:
        steps = [*(count_steps(job) for job in self._jobs), 0]
        for clients in range(len(self._jobs), 0, -1):
            together = steps[clients - 1] - steps[clients]
            most = max(_MOST_SAMPLES_A_TIMETABLE // (clients * _widest(self._jobs[:clients])), 1)
            for done in range(0, together, most):
                self._run(clients, min(most, together - done))
        weights, visits, seen = self._weights.cpu(), self._visits.cpu().numpy(), self._seen.cpu().numpy()
        taken, largest, losses = self._steps.tolist(), self._largest.tolist(), self._losses.tolist()
        shares = seen.sum(1) / max(seen.sum(), 1) * (time.perf_counter() - self._started)
        for client, job in enumerate(self._jobs):
            rows = slice(*self._offsets[client : client + 2])
            tally = Tally(taken[client], largest[client], visits[rows], seen[client], losses[client])
            own: Weights = {name: value.numpy().copy() for name, value in self._layers(weights[client]).items()}
            yield JobOutcome.of(job, own, float(shares[client]), tally, self._labels[rows])

    def _run(self, clients: int, steps: int) -> None:
        """The next `steps` steps of the first `clients` clients."""
        jobs, timetable = self._jobs[:clients], self._tensor(self._timetable(clients, steps))
        settings = np.array([(job.learning_rate, job.momentum, job.proximal_mu) for job in jobs], np.float32)
        learning_rate, momentum, mu = self._tensor(settings).split(1, dim=1)
        state = self._weights[:clients], self._sent[:clients], self._velocity[:clients]
        proximal = any(job.proximal_mu for job in jobs)
        sgd = Sgd(*state, learning_rate, momentum, mu if proximal else None, self._steps[:clients])
        # The step's number lives on the device, so that a replayed graph moves on to the next batch by itself.
        now = self._tensor(np.zeros(1, np.int64))

        def step() -> None:
            real, rows, top, left, flipped = timetable.index_select(0, now)[0].long().unbind(2)
            inputs = as_floats(self._cropped(rows, top, left, flipped) if self._augmented else self._samples[rows])
            weights = sgd.weights.detach().requires_grad_()
            logits = torch.func.vmap(self._forward)(weights, inputs).flatten(0, 1)
            targets, sizes = self._targets[rows], real.sum(1)
            losses = torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
            sums = (losses.view_as(real) * real).sum(1)
            sgd.step(torch.autograd.grad((sums / sizes).sum(), weights)[0])
            self._losses[:clients].add_(sums.detach())
            self._largest[:clients].clamp_(min=sizes)
            self._visits.scatter_add_(0, rows.flatten(), real.flatten())
            self._seen[:clients].scatter_add_(1, targets, real)
            now.add_(1)

        _repeat(step, steps, self._device)

    def _timetable(self, clients: int, steps: int) -> Array:
        """(steps, clients, samples, 5): whether a sample is real, its row, and its crop."""
        table = np.zeros((steps, clients, _widest(self._jobs[:clients]), 5), np.int32)
        for client, own in enumerate(table.swapaxes(0, 1)):
            for batch, (rows, crops) in zip(own, islice(self._schedules[client], steps), strict=True):
                batch[: len(rows), 0], batch[: len(rows), 1] = 1, rows
                if crops is not None:
                    batch[: len(rows), 2:] = crops
            own[..., 1] += self._offsets[client]
        return table

    def _cropped(self, rows: Tensor, top: Tensor, left: Tensor, flipped: Tensor) -> Tensor:
        down, across = self._crops[:, 0][top][:, :, None, :, None], self._crops[left, flipped][:, :, None, None, :]
        return self._samples[rows].take_along_dim(down, 3).take_along_dim(across, 4)

    def _forward(self, weights: Tensor, inputs: Tensor) -> Tensor:
        return torch.func.functional_call(self._module, self._layers(weights), inputs)

    def _layers(self, flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([shape.numel() for shape in self._shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self._shapes.items(), parts, strict=True)}

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def _repeat(step: Callable[[], None], times: int, device: torch.device) -> None:
    """Call `step`, which must keep all of its state in tensors on `device`, `times` times: as a CUDA graph if many."""
    if device.type != "cuda" or times < _WORTH_A_GRAPH:
        for _ in range(times):
            step()
        return
    with torch.cuda.device(device):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_STEPS):
                step()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        # Capturing runs nothing.
        with torch.cuda.graph(graph, stream=side):
            step()
        for _ in range(times - _WARM_UP_STEPS):
            graph.replay()
        torch.cuda.synchronize()
