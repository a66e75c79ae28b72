"""The size of a client's update, from the serialized arrays that it was sent and that it returns."""

import io
import math
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Message

Model = Mapping[str, bytes]
"""Serialized arrays by name. These are the app's own bytes, never copies."""

Pairs = dict[str, tuple[np.ndarray, np.ndarray]]
"""Each array as it was sent and as it was returned."""

_CHUNK = 1 << 16
_NO_MODEL = re.compile("delta|diff(?!usion)|grad|update(?!d)", re.IGNORECASE)
# Arrays of one size are told apart by their first values, and compared in groups of bounded size.
_HEAD, _GROUP = 64, 256


def models_in(message: Message) -> dict[str, Model]:
    """The message's models by record. They outlast an app that empties or overwrites the message."""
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


def pairs(before: Model, after: Model) -> Pairs:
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
    """The L2 norm of the returned model minus the one sent. None unless what is returned is that model, trained."""
    old_key, new_key = (next(iter(models)) if len(models) == 1 else "arrays" for models in (sent, returned))
    if new_key != old_key and _NO_MODEL.search(new_key):
        return None
    return distance(pairs(sent.get(old_key, {}), returned.get(new_key, {})))


def distance(arrays: Pairs) -> float | None:
    """How far training has moved a model. None if the returned arrays do not look like the sent ones, moved."""
    if not arrays:
        return None
    with np.errstate(all="ignore"):
        moved, is_model = _measure(arrays)
        if not is_model:
            # BatchNorm's variances follow the data, and may fall to a fraction of what was sent. The weights decide.
            signed = {name: pair for name, pair in arrays.items() if not (np.minimum(*pair) > 0).all()}
            most = 2 * sum(old.size for old, _ in signed.values()) > sum(old.size for old, _ in arrays.values())
            is_model = most and len(signed) < len(arrays) and _measure(signed)[1]
        return moved if is_model and not _is_reordered(arrays) else None


def _measure(arrays: Pairs) -> tuple[float, bool]:
    """The distance, and whether it is that of a model.

    A trained model is nearer to the one sent than to zero, and a difference or a gradient is not. What dwarfs the sent
    model, as a diverged one does, has much the same norm whichever it is, and so keeps it. So does the model with its
    sign turned, which an attacker sends.
    """
    moved, size, blank = map(math.sqrt, np.sum([_squares(old, new) for old, new in arrays.values()], axis=0))
    if not math.isfinite(moved):
        return moved, True
    if moved <= 1.02 * size:
        return moved, blank <= 0.7 * moved
    sent = math.sqrt(sum(_squares(old, old)[1] for old, _ in arrays.values()))
    negated = size > 0.9 * sent and moved > 0.997 * (size + sent)
    return moved, negated or moved >= 10 * sent


def _squares(old: np.ndarray, new: np.ndarray) -> tuple[float, float, float]:
    """The sums of squares of the change, of `new`, and of the change where `new` holds next to nothing of `old`."""
    moved = size = blank = 0.0
    for start in range(0, new.size, _CHUNK):
        part = new[start : start + _CHUNK].astype(np.float64)
        size += dot(part, part)
        zeros = part == 0
        part -= old[start : start + _CHUNK]
        moved += dot(part, part)
        if zeros.any():
            part *= zeros
            blank += dot(part, part)
    return moved, size, moved if size < moved / 25 else blank


def dot(first: np.ndarray, second: np.ndarray) -> float:
    """The dot product. Unlike NumPy's it wakes no BLAS threads, and its sum does not depend on their number."""
    return float(np.einsum("i,i->", first, second))


def _is_reordered(arrays: Pairs) -> bool:
    """Whether some arrays of one size have changed places: each is much nearer to another's sent values."""
    by_size: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    for old, new in arrays.values():
        by_size.setdefault(old.size, []).append((old[:_HEAD], new[:_HEAD]))
    for size, heads in by_size.items():
        if size < 2 or len(heads) < 2:
            continue
        for start in range(0, len(heads), _GROUP):
            sent, returned = np.array(heads[start : start + _GROUP], np.float64).swapaxes(0, 1)
            gaps = (returned**2).sum(1)[:, None] + (sent**2).sum(1) - 2 * np.einsum("ik,jk->ij", returned, sent)
            displaced = np.abs(gaps.min(1)) < gaps.diagonal() / 10
            if displaced.any() and displaced[gaps.argmin(1)[displaced]].all():
                return True
    return False
