"""Each sample's own gradient."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from tracekit_torch.workload.jobs import Setup
from tracekit_torch.workload.modules import build_module, exclusive_fp32, tensors
from tracekit_torch.workload.samples import Array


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
