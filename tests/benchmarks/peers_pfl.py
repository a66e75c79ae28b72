"""One of pfl's processes in the race, with what helps it most.

Shards stay in memory as padded tensors, a batch is augmented in one indexing step, the model is channels-last and
the optimizer fused, pfl's own balancer hands out the longest clients first, and the processes share the evaluation.
"""

import os
from dataclasses import replace
from functools import partial
from itertools import chain, cycle
from unittest.mock import patch

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics

from tests.benchmarks.peers import LEARNING_RATE, MOMENTUM, Result, folder, read_course
from tracekit_torch import build_module, load_data, tensors

RANK, PROCESSES = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
LAYOUT = torch.channels_last


class Shard(Dataset):
    steps = 0
    """Batches handed out by this process in this round."""

    def __init__(self, setup, client):
        pictures, targets = tensors(setup, client.indices)
        padded = torch.nn.functional.pad(pictures, (4, 4, 4, 4), "reflect")
        both = torch.stack([padded, padded.flip(3)], 1).movedim(2, 4).contiguous().movedim(4, 2)
        super().__init__((both, targets))
        self.windows = both.unfold(3, 32, 1).unfold(4, 32, 1)
        self.client = client

    def iter(self, batch_size):
        targets = self.raw_data[1]
        for rows in torch.randperm(len(targets), device=targets.device).split(batch_size):
            flipped = torch.randint_like(rows, 2)
            top, left = torch.randint(9, (2, len(rows)), device=rows.device)
            Shard.steps += 1
            yield self.windows[rows, flipped, :, top, left].contiguous(memory_format=LAYOUT), targets[rows]


class OwnSettings(FederatedAveraging):
    def simulate_one_user(self, model, user_dataset, central_context):
        client = user_dataset.client
        own = central_context.model_train_params.static_clone(
            local_batch_size=client.batch_size, local_num_epochs=client.epochs
        )
        context = replace(central_context, model_train_params=own, do_evaluation=False)
        return super().simulate_one_user(model, user_dataset, context)


class Evaluation(TrainingProcessCallback):
    def __init__(self, setup, module):
        self.module, self.result, self.total = module, Result(), load_data(setup).central
        pictures, targets = tensors(setup, np.arange(RANK, self.total, PROCESSES), test=True)
        self.batches = list(zip(pictures.contiguous(memory_format=LAYOUT).split(128), targets.split(128), strict=True))

    @torch.no_grad()
    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        right = sum(int((self.module(x).argmax(1) == y).sum()) for x, y in self.batches)
        sums, Shard.steps = torch.tensor([Shard.steps, right]), 0
        if PROCESSES > 1:
            torch.distributed.all_reduce(sums)
        if RANK == 0:
            self.result.finish_round(sums[0], sums[1] / self.total)
        return False, Metrics()


def main():
    # pfl joins its processes on this import. They meet through a file, since torchrun would listen on every interface.
    meeting = (folder() / f"meeting-{os.environ.get('TORCHELASTIC_RUN_ID')}").as_uri()
    join = partial(torch.distributed.init_process_group, init_method=meeting, rank=RANK, world_size=PROCESSES)
    with patch("torch.distributed.init_process_group", join):
        from pfl.model.pytorch import PyTorchModel

    course = read_course()
    torch.manual_seed(RANK)
    module = build_module(course.setup, course.weights).to(memory_format=LAYOUT)
    module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
    module.metrics = lambda x, y: {}
    local = partial(torch.optim.SGD, momentum=MOMENTUM, fused=True)
    model = PyTorchModel(module, local, torch.optim.SGD(module.parameters(), lr=1))
    shards = [Shard(course.setup, client) for client in course.clients]
    work = {number: len(client.indices) * client.epochs for number, client in enumerate(course.clients)}
    clients = FederatedDataset(shards.__getitem__, cycle(chain(*course.schedule)).__next__, work)
    OwnSettings().run(
        NNAlgorithmParams(
            central_num_iterations=len(course.schedule),
            evaluation_frequency=len(course.schedule) + 1,
            train_cohort_size=len(course.schedule[0]),
            val_cohort_size=0,
        ),
        SimulatedBackend(clients, clients, [WeightByDatapoints()]),
        model,
        NNTrainHyperParams(local_num_epochs=1, local_learning_rate=LEARNING_RATE, local_batch_size=1),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[Evaluation(course.setup, module)],
    )


if __name__ == "__main__":
    main()
