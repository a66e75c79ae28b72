"""The two models' shapes and first weights, in the layout of their modules' `state_dict`."""

import math

import numpy as np

from tracekit.seeds import derive_seed
from tracekit_torch.workload.data import load_data
from tracekit_torch.workload.jobs import Setup, Weights


def layer_shapes(setup: Setup) -> dict[str, tuple[int, ...]]:
    """The shape of each layer's weight. Its bias has one value for each row."""
    data = load_data(setup)
    classes = len(data.classes)
    if setup.model == "mlp":
        return {"fc1": (64, data.features), "fc2": (classes, 64)}
    return {"conv1": (6, 3, 5, 5), "conv2": (16, 6, 5, 5), "fc1": (120, 400), "fc2": (84, 120), "fc3": (classes, 84)}


def initial_weights(setup: Setup, seed: int) -> Weights:
    """Weights from PyTorch's default distribution, uniform within 1/sqrt(inputs), that depend only on `seed`."""
    random = np.random.default_rng(derive_seed(seed, "weights"))
    weights = {}
    for name, shape in layer_shapes(setup).items():
        bound = math.prod(shape[1:]) ** -0.5
        weights[f"{name}.weight"] = random.uniform(-bound, bound, shape).astype(np.float32)
        weights[f"{name}.bias"] = random.uniform(-bound, bound, shape[0]).astype(np.float32)
    return weights
