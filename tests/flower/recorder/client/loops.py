"""A small PyTorch task, and training loops as users write them."""

from collections import Counter

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from tests.flower.recorder.client.nodes import node_of

X = torch.randn(50, 4, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0] * 25 + [1] * 18 + [4] * 7)
COUNTS = {"0": 25, "1": 18, "4": 7}
TRAIN = TensorDataset(X, Y)
HELD_OUT = TensorDataset(X[:12], torch.tensor([2] * 9 + [3] * 3))
HELD_OUT_COUNTS = {"2": 9, "3": 3}


class Stream(IterableDataset):
    def __init__(self, samples=TRAIN):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def loader(dataset=TRAIN, batch_size=8, **options):
    return DataLoader(dataset, batch_size=batch_size, **options)


def counts_of(labels):
    return {str(label): count for label, count in Counter(int(label) for label in labels).items()}


def classify(model, batch):
    return nn.CrossEntropyLoss()(model(batch[0]), batch[1])


def fit(batches, epochs=1, loss=classify, outputs=5, between=lambda: None):
    model = nn.Linear(4, outputs)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for _ in range(epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        between()
    return model


def look_at(batches):
    for _ in batches:
        pass


@torch.no_grad()
def score(batches, loss=classify, outputs=5):
    model = nn.Linear(4, outputs)
    for batch in batches:
        loss(model, batch)


def accuracy(position=1):
    return lambda model, batch: (model(batch[0]).argmax(1) == batch[position]).sum()


def observed(work, **options):
    """The report on `work`, once it is clear that recording changed neither its model nor the random state."""
    outcomes = []

    def seeded():
        torch.manual_seed(1)
        model = work()
        outcomes.append([torch.get_rng_state(), *(model.state_dict().values() if model else ())])

    seeded()
    report = node_of(seeded, **options).report()
    assert all(torch.equal(plain, recorded) for plain, recorded in zip(*outcomes, strict=True))
    return {"steps": report["steps"], **report["profile"]}


def partial(profile):
    return {name for name, origin in profile["origins"].items() if origin == "partial"}
