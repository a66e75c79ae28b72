"""A Dirichlet split by hand, and SGD corrected by control variates."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split


def make_net():
    return nn.Sequential(nn.Linear(64, 24), nn.ReLU(), nn.Linear(24, 10))


def load_datasets(config, num_clients):
    """The training and validation loaders of all clients."""
    x, y = (part[:650] for part in load_digits(return_X_y=True))
    digits = TensorDataset(torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y))
    rng = np.random.default_rng(config["dataset_seed"])
    shares = rng.dirichlet([config["alpha"]] * num_clients, size=10)
    owners = np.array([rng.choice(num_clients, p=shares[label]) for label in y])
    trainloaders, valloaders = [], []
    for client in range(num_clients):
        own = Subset(digits, np.flatnonzero(owners == client).tolist())
        held = int(len(own) * config["val_split"])
        generator = torch.Generator().manual_seed(config["dataset_seed"])
        trainset, valset = random_split(own, [len(own) - held, held], generator)
        batch_size = max(1, int(len(trainset) * config["batch_size_ratio"]))
        trainloaders.append(DataLoader(trainset, batch_size=batch_size, shuffle=True))
        valloaders.append(DataLoader(valset, batch_size=batch_size))
    return trainloaders, valloaders


class CorrectedSGD(torch.optim.SGD):
    @torch.no_grad()
    def corrected_step(self, server_cv, client_cv):
        self.step()
        group = self.param_groups[0]
        for parameter, theirs, ours in zip(group["params"], server_cv, client_cv, strict=True):
            parameter.sub_(theirs - ours, alpha=group["lr"])


def train_scaffold(net, loader, epochs, learning_rate, weight_decay, server_cv, client_cv):
    optimizer = CorrectedSGD(net.parameters(), lr=learning_rate, weight_decay=weight_decay)
    tally = Tally()
    net.train()
    for _ in range(epochs):
        tally.new_pass()
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.corrected_step(server_cv, client_cv)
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
