"""The size of a client's update, from the serialized arrays that it was sent and that it returns."""

import io
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Message

Model = Mapping[str, bytes]
"""Serialized arrays by name. These are the app's own bytes, never copies."""

_CHUNK = 1 << 16


def models_in(message: Message) -> dict[str, Model]:
    """References to the bytes, which outlast an app that empties or overwrites the message."""
    return {
        key: {name: array.data for name, array in record.items()}
        for key, record in message.content.array_records.items()
    }


def legacy_model(carrier: Any) -> Model:
    """The model in a legacy instruction or result, under the names that it has on a Grid."""
    tensors = carrier.parameters.tensors if hasattr(carrier, "parameters") else ()
    return {str(position): tensor for position, tensor in enumerate(tensors)}


@lru_cache(maxsize=1024)
def _layout(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def view(data: bytes) -> np.ndarray | None:
    """The array in `.npy` bytes, without a copy. None for anything else, such as serialized trees."""
    if not data.startswith(b"\x93NUMPY\x01"):
        return None
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _layout(data[8:start])
    return np.frombuffer(data, dtype, math.prod(shape), start).reshape(shape, order="F" if fortran else "C")


def pairs(before: Model, after: Model) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """The floating-point arrays of two models, flat and by name. Empty unless the models correspond."""
    if before.keys() != after.keys():
        return {}
    found = {}
    for name, data in after.items():
        old, new = view(before[name]), view(data)
        if old is None or new is None or old.shape != new.shape:
            return {}
        # Integer arrays are counters, such as BatchNorm's number of batches, and would swamp the weights.
        if old.dtype.kind == new.dtype.kind == "f":
            found[name] = (old.ravel(), new.ravel())
    return found


def update_norm(sent: Mapping[str, Model], returned: Mapping[str, Model]) -> float | None:
    """The L2 norm of the returned model minus the one sent. None unless the two correspond."""
    before, after = (
        next(iter(models.values())) if len(models) == 1 else models.get("arrays", {}) for models in (sent, returned)
    )
    with np.errstate(all="ignore"):
        squares = [_squared_distance(old, new) for old, new in pairs(before, after).values()]
    return math.sqrt(sum(squares)) if squares else None


def _squared_distance(old: np.ndarray, new: np.ndarray) -> float:
    total = 0.0
    for start in range(0, new.size, _CHUNK):
        difference = new[start : start + _CHUNK].astype(np.float64)
        difference -= old[start : start + _CHUNK]
        # Unlike `dot`, this wakes no BLAS threads, and its sum does not depend on their number.
        total += float(np.einsum("i,i->", difference, difference))
    return total
