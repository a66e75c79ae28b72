"""The training that every fast path must match, written the ordinary way with PyTorch."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tracekit_torch import Job, initial_weights, load_data
from tracekit_torch.workload.jobs import batches


class Cnn(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 5)
        self.fc1, self.fc2, self.fc3 = nn.Linear(400, 120), nn.Linear(120, 84), nn.Linear(84, classes)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))


class Mlp(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(196, 64), nn.Linear(64, classes)

    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x)))


def plain_module(setup, weights):
    module = {"cnn": Cnn, "mlp": Mlp}[setup.model](len(load_data(setup).classes))
    module.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return module


def augmented(picture, top, left, flipped):
    crop = F.pad(picture, (4, 4, 4, 4), "reflect")[:, top : top + 32, left : left + 32]
    return crop.flip(2) if flipped else crop


def plain_training(setup, job):
    """The weights, the mean loss and the number of steps."""
    split, module = load_data(setup).train, plain_module(setup, job.weights)
    parameters = list(module.parameters())
    sent = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.SGD(parameters, job.learning_rate, job.momentum)
    losses = []
    for rows, crops in batches(job, setup.model == "cnn"):
        x, y = torch.tensor(split.take(job.indices[rows])) / 255, torch.tensor(split.targets[job.indices[rows]])
        if crops is not None:
            x = torch.stack([augmented(picture, *crop) for picture, crop in zip(x, crops, strict=True)])
        loss = F.cross_entropy(module(x), y)
        pull = sum((now - then).square().sum() for now, then in zip(parameters, sent, strict=True))
        optimizer.zero_grad()
        (loss + job.proximal_mu / 2 * pull).backward()
        optimizer.step()
        losses.append((loss.item(), len(y)))
    mean = np.average([loss for loss, _ in losses], weights=[size for _, size in losses]) if losses else np.nan
    return {name: value.numpy() for name, value in module.state_dict().items()}, mean, len(losses)


def odd_jobs(setup):
    """Ragged last batches, a batch of one, one larger than the client or a kernel's, repeats, and nothing to do."""
    # Larger first weights and steps than the workload's, so that every layer moves far more than the tolerance.
    first, second = ({name: 2 * value for name, value in initial_weights(setup, seed).items()} for seed in (0, 1))
    large = 70 if setup.model == "cnn" else 600
    return [
        Job(first, np.arange(21), 8, 2, 1, learning_rate=0.01),
        Job(second, np.arange(21), 8, 2, 1, learning_rate=0.01, proximal_mu=5.0),
        Job(first, np.arange(0), 8, 2, 2),
        Job(first, np.array([7, 7, 9]), 1, 1, 3, learning_rate=0.003, momentum=0.0),
        Job(second, np.arange(100, 105), 128, 3, 4, learning_rate=0.01, momentum=0.5, proximal_mu=0.1),
        Job(first, np.arange(12), 4, 0, 5),
        Job(first, np.arange(large + 3), large, 1, 6, learning_rate=0.02),
    ]
