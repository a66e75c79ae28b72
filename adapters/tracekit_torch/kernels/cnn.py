"""The CNN's passes."""

import numpy as np

from tracekit_torch.batches import MARGIN
from tracekit_torch.data.pictures import as_floats
from tracekit_torch.jobs import Array
from tracekit_torch.kernels.parameters import Parameters


class Cnn:
    def __init__(self, parameters: Parameters, gradient: Parameters, size: int) -> None:
        self._parameters, self._gradient = parameters, gradient

    @staticmethod
    def prepare(samples: Array) -> Array:
        return np.pad(samples, ((0, 0), (0, 0), (MARGIN, MARGIN), (MARGIN, MARGIN)), "reflect")

    def _run(self, pictures):
        import torch
        import torch.nn.functional as F

        torch.set_num_threads(1)
        w = {k: torch.from_numpy(v).requires_grad_() for k, v in self._parameters.weights().items()}
        x = torch.from_numpy(as_floats(pictures))
        for name in ("conv1", "conv2"):
            x = F.max_pool2d(F.conv2d(x, w[f"{name}.weight"], w[f"{name}.bias"]), 2).relu()
        x = x.flatten(1)
        for name in ("fc1", "fc2", "fc3"):
            x = F.linear(x.relu(), w[f"{name}.weight"], w[f"{name}.bias"])
        return w, x

    def forward(self, prepared: Array) -> Array:
        return self._run(prepared[..., MARGIN:-MARGIN, MARGIN:-MARGIN])[1].detach().numpy().T.copy()

    def backward(self, prepared: Array, rows: Array, crops: Array, targets: Array) -> Array:
        import torch

        cut = [prepared[i, :, t : t + 32, u : u + 32][..., :: 1 - 2 * f] for i, (t, u, f) in zip(rows, crops)]
        w, logits = self._run(np.stack(cut))
        losses = torch.nn.functional.cross_entropy(logits, torch.from_numpy(targets), reduction="none")
        losses.mean().backward()
        self._gradient.load({k: v.grad.numpy() for k, v in w.items()})
        return losses.detach().numpy()
