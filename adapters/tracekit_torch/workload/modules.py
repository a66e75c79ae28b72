"""The two models as plain PyTorch modules. They define what the CPU's kernels must compute."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from tracekit_torch.workload.data import load_data
from tracekit_torch.workload.jobs import Setup
from tracekit_torch.workload.models import layer_shapes
from tracekit_torch.workload.samples import Array

_lock = threading.Lock()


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
    inputs = as_floats(torch.from_numpy(split.take(indices)).to(setup.device))
    return inputs, torch.from_numpy(split.labels(indices)).to(setup.device)


def as_floats(samples: Tensor) -> Tensor:
    """Pixels from 0 to 1, and feature vectors as they are. Pictures cross to the device as bytes."""
    return samples / 255 if samples.dtype == torch.uint8 else samples


def score_with_module(setup: Setup, weights: Mapping[str, Array], indices: Array) -> Array:
    """Three rows: whether each of these test samples was told right, its loss, and its class."""
    with exclusive_fp32(), torch.no_grad():
        module, scores = build_module(setup, weights), []
        for start in range(0, len(indices), 2048):
            inputs, targets = tensors(setup, indices[start : start + 2048], test=True)
            logits = module(inputs)
            losses = nn.functional.cross_entropy(logits, targets, reduction="none")
            scores.append(torch.stack([(logits.argmax(1) == targets).float(), losses, targets.float()]))
        return torch.hstack(scores).cpu().numpy()


@contextmanager
def exclusive_fp32() -> Iterator[None]:
    """Switch off TF32, which keeps ten bits of a number and would set a GPU's weights apart from a CPU's.

    The switches hold for the whole process, and a capture allows no other work, so threads take turns.
    """
    with _lock, torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("highest")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)


def sample_gradients(setup: Setup, weights: Mapping[str, Array]) -> Callable[[Array], Array]:
    """A function from training samples' indices to their gradients of the loss at `weights`, one flat row each."""
    module = build_module(setup, weights)
    parameters = {name: value.detach() for name, value in module.named_parameters()}

    def loss(at: dict[str, Tensor], sample: Tensor, target: Tensor) -> Tensor:
        return nn.functional.cross_entropy(torch.func.functional_call(module, at, sample[None]), target[None])

    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0))

    def gradients(indices: Array) -> Array:
        with exclusive_fp32():
            found = each(parameters, *tensors(setup, indices))
        return torch.cat([value.flatten(1) for value in found.values()], 1).cpu().numpy()

    return gradients
