"""The model and the data. Nothing here knows about tracekit."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset


class Digits(Dataset):
    """Every `step`-th digit from `start` on, as dicts."""

    def __init__(self, split, start=0, step=1):
        data = load_digits()
        rows = slice(start, 1400, step) if split == "train" else slice(1400 + start, None, step)
        self.images, self.targets = torch.from_numpy(data.data[rows]).float() / 16, data.target[rows].tolist()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        return {"image": self.images[index], "label": self.targets[index]}


def make_model(weights=None):
    torch.manual_seed(0)
    model = torch.nn.Linear(64, 10)
    if weights is not None:
        model.load_state_dict(dict(zip(model.state_dict(), map(torch.tensor, weights), strict=True)))
    return model


def get_weights(model):
    return [value.numpy() for value in model.state_dict().values()]


def score(model, loader):
    """The mean loss and the accuracy."""
    with torch.no_grad():
        pairs = [(model(batch["image"]), batch["label"]) for batch in loader]
    scores, labels = map(torch.cat, zip(*pairs, strict=True))
    return torch.nn.functional.cross_entropy(scores, labels).item(), (scores.argmax(1) == labels).float().mean().item()
