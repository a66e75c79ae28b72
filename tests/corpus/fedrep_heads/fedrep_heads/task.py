"""A few classes for each client, and a model in two parts."""

import json
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset
from flwr_datasets.partitioner import PathologicalPartitioner
from PIL import Image
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms

PARTITIONER = None
PLAIN = transforms.Compose([transforms.ToTensor(), transforms.Normalize((0.29,), (0.35,))])
SHIFTED = transforms.Compose([transforms.RandomCrop(8, padding=1), PLAIN])


class SplitNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(64, 32), nn.ReLU())
        self.head = nn.Linear(32, 10)

    def forward(self, x):
        return self.head(self.body(x))


def load_data(partition_id, num_partitions, context):
    global PARTITIONER
    config = context.run_config
    if PARTITIONER is None:
        digits = load_digits()
        pictures = [Image.fromarray((pixels * 15).astype("uint8")) for pixels in digits.images[:700]]
        table = Dataset.from_dict({"img": pictures, "label": digits.target[:700]})
        PARTITIONER = PathologicalPartitioner(
            num_partitions=num_partitions,
            partition_by="label",
            num_classes_per_partition=config["dataset-split-num-classes"],
            class_assignment_mode="random",
            seed=config["dataset-split-seed"],
        )
        PARTITIONER.dataset = table
    parts = PARTITIONER.load_partition(partition_id).train_test_split(
        train_size=config["dataset-split-fraction"], seed=config["dataset-split-seed"]
    )

    def for_training(batch):
        return {**batch, "img": [SHIFTED(picture) for picture in batch["img"]]}

    def for_testing(batch):
        return {**batch, "img": [PLAIN(picture) for picture in batch["img"]]}

    trainloader = DataLoader(parts["train"].with_transform(for_training), config["batch-size"], shuffle=True)
    return trainloader, DataLoader(parts["test"].with_transform(for_testing), config["batch-size"])


def train(net, loader, config):
    head_epochs, body_epochs = config.get("num-local-epochs", 5), config.get("num-rep-epochs", 1)
    groups = [
        {"params": [p for p in net.parameters() if p.ndim > 1], "weight_decay": 1e-4},
        {"params": [p for p in net.parameters() if p.ndim == 1]},
    ]
    optimizer = torch.optim.SGD(groups, lr=config.get("learning-rate", 0.01), momentum=config["momentum"])
    tally = Tally()
    net.train()
    for epoch in range(head_epochs + body_epochs):
        net.head.requires_grad_(epoch < head_epochs)
        net.body.requires_grad_(epoch >= head_epochs)
        tally.new_pass()
        for batch in loader:
            loss = nn.functional.cross_entropy(net(batch["img"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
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
