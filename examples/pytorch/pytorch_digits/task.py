"""The model, the data and the loops. Nothing here knows about tracekit."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset, random_split

TEST_SAMPLES = 297


class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16, dtype=torch.float32), torch.tensor(labels)


def load_data(partition_id, num_partitions, batch_size):
    """A client's loaders. Its share is a slice of the digits in order of label, so clients differ."""
    images, labels = (part[TEST_SAMPLES:] for part in digits())
    indices = labels.argsort(stable=True).tensor_split(num_partitions)[partition_id]
    partition = Subset(TensorDataset(images, labels), indices.tolist())
    train_set, validation_set = random_split(partition, [0.8, 0.2], torch.Generator().manual_seed(42))
    return DataLoader(train_set, batch_size, shuffle=True), DataLoader(validation_set, batch_size)


def load_test_data():
    return DataLoader(TensorDataset(*(part[:TEST_SAMPLES] for part in digits())), batch_size=128)


def train(model, loader, epochs, learning_rate):
    optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
    model.train()
    total = 0.0
    for _ in range(epochs):
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            total += loss.item()
    return total / (epochs * len(loader))


@torch.no_grad()
def test(model, loader):
    model.eval()
    loss, correct = 0.0, 0
    for images, labels in loader:
        scores = model(images)
        loss += nn.functional.cross_entropy(scores, labels, reduction="sum").item()
        correct += (scores.argmax(dim=1) == labels).sum().item()
    return loss / len(loader.dataset), correct / len(loader.dataset)
