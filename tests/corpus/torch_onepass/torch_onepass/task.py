"""A small CNN on a FederatedDataset that is read from a local Parquet file."""

import json
import os
import tempfile
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import DirichletPartitioner
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import Compose, Normalize, ToTensor

DATA_DIR = Path(tempfile.gettempdir()) / "torch-onepass-digits"
PREPARE = Compose([ToTensor(), Normalize((0.25,), (0.35,))])
fds = None  # Made once in each process.


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 8, 3, padding=1)
        self.fc = nn.Linear(8 * 4 * 4, 10)

    def forward(self, x):
        return self.fc(nn.functional.max_pool2d(self.conv(x).relu(), 2).flatten(1))


def export_digits():
    digits = load_digits()
    pictures = [Image.fromarray((pixels * 15).astype("uint8")) for pixels in digits.images[:700]]
    table = Dataset.from_dict({"image": pictures, "label": digits.target[:700]})
    DATA_DIR.mkdir(exist_ok=True)
    draft = DATA_DIR / f".{os.getpid()}"  # Several nodes may get here at once.
    table.to_parquet(draft)
    draft.replace(DATA_DIR / "train.parquet")


def apply_transforms(batch):
    batch["image"] = [PREPARE(picture) for picture in batch["image"]]
    return batch


def load_data(partition_id, num_partitions):
    global fds
    if fds is None:
        if not (DATA_DIR / "train.parquet").exists():
            export_digits()
        partitioner = DirichletPartitioner(num_partitions, "label", alpha=0.5, min_partition_size=40, seed=42)
        fds = FederatedDataset(dataset=str(DATA_DIR), partitioners={"train": partitioner})
    parts = fds.load_partition(partition_id).train_test_split(test_size=0.2, seed=42)
    parts = parts.with_transform(apply_transforms)
    return DataLoader(parts["train"], batch_size=16, shuffle=True), DataLoader(parts["test"], batch_size=16)


def train(net, loader, lr):
    """One pass over the data."""
    optimizer = torch.optim.SGD(net.parameters(), lr=lr, momentum=0.9)
    tally, total = Tally(), 0.0
    tally.new_pass()
    net.train()
    for batch in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(net(batch["image"]), batch["label"])
        loss.backward()
        optimizer.step()
        total += loss.item()
        tally.see(batch["image"], batch["label"], optimizer)
    return total / len(loader), tally


@torch.no_grad()
def test(net, loader):
    net.eval()
    tally, loss, correct = Tally(), 0.0, 0
    tally.new_pass()
    for batch in loader:
        inputs, labels = batch["image"], batch["label"]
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
