"""The two models as plain PyTorch modules. They define what the fast kernels must compute."""

from collections import OrderedDict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn

from tracekit_torch.data.loading import load_data
from tracekit_torch.data.pictures import as_floats
from tracekit_torch.jobs import Array, Setup
from tracekit_torch.models import layer_shapes


def build_module(setup: Setup, weights: Mapping[str, Array]) -> nn.Module:
    """The model on `setup.device`, holding a copy of `weights`. It draws nothing from torch's global generator."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name, shape in layer_shapes(setup).items():
        if name.startswith("conv"):
            layers[name] = nn.Conv2d(shape[1], shape[0], shape[2], device="meta")
            layers[f"{name}_relu"] = nn.ReLU()
            layers[f"{name}_pool"] = nn.MaxPool2d(2)
        else:
            layers[f"{name}_input"] = nn.Flatten() if name == "fc1" else nn.ReLU()
            layers[name] = nn.Linear(shape[1], shape[0], device="meta")
    module = nn.Sequential(layers)
    state = {name: torch.tensor(value, dtype=torch.float32, device=setup.device) for name, value in weights.items()}
    module.load_state_dict(state, assign=True)
    return module


def tensors(setup: Setup, indices: Array, *, test: bool = False) -> tuple[Tensor, Tensor]:
    """Samples as the module takes them, not augmented, and their class numbers, both on `setup.device`."""
    data = load_data(setup)
    split = data.test if test else data.train
    indices = np.asarray(indices, np.int64)
    inputs = torch.from_numpy(as_floats(split.take(indices)))
    return inputs.to(setup.device), torch.from_numpy(split.targets[indices]).to(setup.device)
