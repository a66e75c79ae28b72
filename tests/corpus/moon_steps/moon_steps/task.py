"""Generated sensor readings at four sites, and a model-contrastive loop."""

import json
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

SITES = [("north", 280), ("east", 150), ("south", 90), ("west", 50)]


class Net(nn.Module):
    def __init__(self, output_dim):
        super().__init__()
        self.encode = nn.Sequential(nn.Linear(12, 24), nn.ReLU(), nn.Linear(24, output_dim))
        self.classify = nn.Linear(output_dim, 5)

    def forward(self, x):
        return self.classify(self.encode(x))


@cache
def site_data(partition_id, seed):
    centres = np.random.default_rng(seed).normal(size=(5, 12))
    rng, size = np.random.default_rng([seed, partition_id + 1]), SITES[partition_id][1]
    y = torch.tensor(rng.choice(5, size, p=rng.dirichlet([0.8] * 5)))
    x = torch.tensor(centres[y.numpy()] + rng.normal(0.2 * partition_id, 1, (size, 12)), dtype=torch.float32)
    cut = size * 4 // 5
    return TensorDataset(x[:cut], y[:cut]), TensorDataset(x[cut:], y[cut:])


def load_data(partition_id, config, server_round):
    trainset, valset = site_data(partition_id, config["seed"])
    order = torch.Generator().manual_seed(config["seed"] + 100 * server_round + partition_id)
    trainloader = DataLoader(trainset, config["batch-size"], shuffle=True, drop_last=True, generator=order)
    return trainloader, DataLoader(valset, batch_size=64)


def train_moon(net, global_net, previous_net, loader, steps, lr, mu, temperature):
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    tally, batches = Tally(), iter(loader)
    net.train()
    for _ in range(steps):
        try:
            inputs, labels = next(batches)
        except StopIteration:
            batches = iter(loader)
            inputs, labels = next(batches)
        code = net.encode(inputs)
        with torch.no_grad():
            others = torch.stack([global_net.encode(inputs), previous_net.encode(inputs)], dim=1)
        likeness = torch.cosine_similarity(code[:, None], others, dim=2) / temperature
        loss = nn.functional.cross_entropy(net.classify(code), labels) - mu * likeness.log_softmax(1)[:, 0].mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        tally.see(inputs, labels, optimizer)
    return tally


@torch.no_grad()
def test(net, loader):
    net.eval()
    tally, loss, correct = Tally(), 0.0, 0
    for inputs, labels in loader:
        logits = net(inputs)
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()
        tally.see(inputs, labels)
    return loss / len(loader.dataset), correct / len(loader.dataset), tally


class Tally:
    """What a loop really saw. A row that is drawn twice counts twice."""

    def __init__(self):
        self.steps = self.widest = 0
        self.lr = None
        self.labels, self.total = Counter(), 0.0

    def see(self, inputs, labels, optimizer=None):
        self.labels.update(labels.tolist())
        self.total += inputs.double().flatten(1).mean(1).sum().item()
        self.widest = max(self.widest, len(labels))
        if optimizer is not None:
            self.steps += 1
            self.lr = optimizer.param_groups[0]["lr"]

    def write(self, context, phase, server_round=None):
        samples = self.labels.total()
        line = {
            "phase": phase,
            "partition": context.node_config["partition-id"],
            "round": server_round,
            "samples": samples,
            "labels": dict(sorted(self.labels.items())),
            "batch_size": self.widest,
            "epochs": None,
            "steps": self.steps if phase == "train" else None,
            "lr": self.lr,
            "input_mean": self.total / samples,
        }
        with Path(context.run_config.get("log", "log.jsonl")).open("a") as file:
            file.write(json.dumps(line) + "\n")
