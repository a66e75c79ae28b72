"""A model's weights in one flat buffer, so that an optimizer step is a few calls whatever the layers."""

import math
from collections.abc import Mapping

import numpy as np

from tracekit.errors import TracekitError
from tracekit_torch.workload.jobs import Array, Weights


class Parameters:
    """`flat` holds one matrix a layer. A row is one output's weights and then its bias, which meets an input of 1."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._shapes = shapes
        sizes = [shape[0] * (math.prod(shape[1:]) + 1) for shape in shapes.values()]
        self.flat = np.zeros(sum(sizes), np.float32)
        parts = np.split(self.flat, np.cumsum(sizes)[:-1])
        self.layers = {name: part.reshape(shapes[name][0], -1) for name, part in zip(shapes, parts, strict=True)}

    def load(self, weights: Mapping[str, Array]) -> None:
        for name, view in self._views().items():
            if name not in weights or weights[name].shape != view.shape:
                raise TracekitError(f"The weights are for another model or data set: {name} must be {view.shape}.")
            view[...] = weights[name]

    def weights(self) -> Weights:
        return {name: view.copy() for name, view in self._views().items()}

    def _views(self) -> Weights:
        views = {}
        for name, layer in self.layers.items():
            views[f"{name}.weight"] = layer[:, :-1].reshape(self._shapes[name])
            views[f"{name}.bias"] = layer[:, -1]
        return views
