"""Digits as images, and a loop for a model that Opacus has wrapped."""

import json
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset
from flwr_datasets.partitioner import DirichletPartitioner
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Normalize, ToTensor

partitioner = None  # Made once in each process.


def make_net():
    return nn.Sequential(nn.Conv2d(1, 6, 3), nn.Tanh(), nn.Flatten(), nn.Linear(6 * 6 * 6, 10))


def load_data(partition_id, num_partitions):
    global partitioner
    if partitioner is None:
        digits = load_digits()
        pictures = [Image.fromarray((pixels * 15).astype("uint8")) for pixels in digits.images[:720]]
        table = Dataset.from_dict({"img": pictures, "label": digits.target[:720]})
        partitioner = DirichletPartitioner(num_partitions, "label", alpha=0.7, min_partition_size=80, seed=3)
        partitioner.dataset = table
    prepare = Compose([ToTensor(), Normalize((0.5,), (0.5,))])

    def to_tensors(batch):
        batch["img"] = list(map(prepare, batch["img"]))
        return batch

    parts = partitioner.load_partition(partition_id).train_test_split(test_size=0.2, seed=42).with_transform(to_tensors)
    return DataLoader(parts["train"], batch_size=32, shuffle=True), DataLoader(parts["test"], batch_size=32)


def train(net, loader, optimizer, epochs=1):
    criterion, tally = nn.CrossEntropyLoss(), Tally()
    net.train()
    for _ in range(epochs):
        tally.new_pass()
        for batch in loader:
            optimizer.zero_grad()
            criterion(net(batch["img"]), batch["label"]).backward()
            optimizer.step()
            tally.see(batch["img"], batch["label"], optimizer)
    return tally


@torch.no_grad()
def test(net, loader):
    net.eval()
    tally, loss, correct = Tally(), 0.0, 0
    tally.new_pass()
    for batch in loader:
        inputs, labels = batch["img"], batch["label"]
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
