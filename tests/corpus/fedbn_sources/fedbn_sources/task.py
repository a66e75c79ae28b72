"""Four sources of digits that look different, and a network with BatchNorm."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms

SOURCES = {"scans": (0, 210), "negatives": (1, 140), "faxes": (2, 90), "tinted": (3, 55)}  # Block, training size.


class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv = nn.Conv2d(3, 8, 3)
        self.bn = nn.BatchNorm2d(8)
        self.fc = nn.Linear(8 * 6 * 6, num_classes)

    def forward(self, x):
        return self.fc(self.bn(self.conv(x)).relu().flatten(1))


class SourceDigits(Dataset):
    """One source's images. Each source has a test set of its own, of 40."""

    def __init__(self, source, train, transform):
        block, size = SOURCES[source]
        digits, rng = load_digits(), np.random.default_rng(block)
        pool = np.arange(block * 440, (block + 1) * 440)
        odds = np.where(digits.target[pool] % 4 == block, 6.0, 1.0)
        rows = rng.permutation(rng.choice(pool, size + 40, replace=False, p=odds / odds.sum()))
        rows = rows[:size] if train else rows[size:]
        images = digits.images[rows] * 15
        if source == "negatives":
            images = 255 - images
        elif source == "faxes":
            images = np.kron(images > 110, np.ones((2, 2))) * 255
        elif source == "tinted":
            images = images[..., None] * [0.9, 0.5, 0.2] + [10, 60, 120]
        self.images, self.labels, self.transform = images.astype("uint8"), digits.target[rows], transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.images[index])), self.labels[index]


def get_data(context):
    """Every client's loaders, in the order of `to-include`."""
    clients, size = [], context.run_config["batch-size"]
    for source in context.run_config["to-include"].split(","):
        steps = [transforms.Resize((8, 8))] if source == "faxes" else []
        if source != "tinted":
            steps.append(transforms.Grayscale(3))
        transform = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.5] * 3)])
        trainloader = DataLoader(SourceDigits(source, True, transform), batch_size=size, shuffle=True)
        clients.append((trainloader, DataLoader(SourceDigits(source, False, transform), batch_size=size), source))
    return clients


def shared_state(net, algorithm):
    return {key: value for key, value in net.state_dict().items() if algorithm != "FedBN" or "bn" not in key}


def shared_weights(net, algorithm):
    return [value.numpy() for value in shared_state(net, algorithm).values()]


def train(net, loader, epochs, learning_rate):
    optimizer = torch.optim.SGD(net.parameters(), lr=learning_rate)
    criterion, tally = nn.CrossEntropyLoss(), Tally()
    net.train()
    for _ in range(epochs):
        tally.new_pass()
        for inputs, labels in loader:
            optimizer.zero_grad()
            criterion(net(inputs), labels).backward()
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
