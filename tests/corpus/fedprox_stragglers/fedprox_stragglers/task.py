"""Digits in shards of shrinking size, and a proximal training loop."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split


def make_net():
    return nn.Linear(64, 10)


def all_digits():
    x, y = load_digits(return_X_y=True)
    return TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))


def load_data(dataset_config, partition_id, num_partitions):
    """Sort the first 600 digits by label and cut them by a power law."""
    digits = all_digits()
    order = np.argsort(digits.tensors[1][:600].numpy(), kind="stable")
    shares = 1 / np.arange(1, num_partitions + 1)
    cuts = (np.cumsum(shares / shares.sum())[:-1] * len(order)).astype(int)
    shard = Subset(digits, np.split(order, cuts)[partition_id].tolist())
    held = int(len(shard) * dataset_config["val-ratio"])
    generator = torch.Generator().manual_seed(dataset_config["seed"])
    trainset, valset = random_split(shard, [len(shard) - held, held], generator)
    size = dataset_config["batch-size"]
    return DataLoader(trainset, batch_size=size, shuffle=True), DataLoader(valset, batch_size=size)


def train(net, loader, epochs, learning_rate, proximal_mu):
    anchor = [p.detach().clone() for p in net.parameters()]
    optimizer = torch.optim.SGD(net.parameters(), lr=learning_rate, weight_decay=1e-3)
    tally = Tally()
    net.train()
    for _ in range(epochs):
        tally.new_pass()
        for inputs, labels in loader:
            optimizer.zero_grad()
            drift = sum((p - a).square().sum() for p, a in zip(net.parameters(), anchor, strict=True))
            (nn.functional.cross_entropy(net(inputs), labels) + proximal_mu / 2 * drift).backward()
            optimizer.step()
            tally.see(inputs, labels, optimizer)
    return tally


@torch.no_grad()
def test(net, loader):
    net.eval()
    tally, loss, correct = Tally(), 0.0, 0
    tally.new_pass()
    for inputs, labels in loader:
        logits = net(inputs)
        loss += nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        correct += (logits.argmax(1) == labels).sum().item()
        tally.see(inputs, labels)
    return loss / len(loader.dataset), correct / len(loader.dataset), tally


def get_weights(net):
    return [value.numpy().copy() for value in net.state_dict().values()]


def set_weights(net, arrays):
    net.load_state_dict({key: torch.tensor(array) for key, array in zip(net.state_dict(), arrays, strict=True)})


class Tally:
    """What a loop really saw. Samples, labels and the mean are of the last pass; steps are of all passes."""

    def __init__(self):
        self.epochs = self.steps = self.widest = 0
        self.lr = None

    def new_pass(self):
        self.epochs += 1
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
            "epochs": self.epochs if phase == "train" else None,
            "steps": self.steps if phase == "train" else None,
            "lr": self.lr,
            "input_mean": self.total / samples,
        }
        with Path(context.run_config.get("log", "log.jsonl")).open("a") as file:
            file.write(json.dumps(line) + "\n")
