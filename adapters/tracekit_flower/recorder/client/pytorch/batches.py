"""Reading a batch: its size, its parts, and its columns, which are the parts with one value a sample."""

import math
from array import array
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np


def parts_of(batch: Any, prefix: str = "") -> dict[str, Any]:
    """The batch's arrays and lists of scalars, by key or position. Nested ones are named like "1.label"."""
    pairs: Any
    if isinstance(batch, (list, tuple)):
        pairs = zip(batch._fields, batch, strict=True) if hasattr(batch, "_fields") else enumerate(batch)
    elif isinstance(batch, Mapping):
        pairs = batch.items()
    elif _is_array(batch):
        return {"0": batch}
    else:
        # Graph libraries and hand-made batch classes hold their targets in an attribute.
        return {key: getattr(batch, key) for key in ("y", "label", "labels") if _is_array(getattr(batch, key, None))}
    parts = {}
    for key, value in pairs:
        if _is_array(value) or _is_scalars(value):
            parts[f"{prefix}{key}"] = value
        elif isinstance(value, int | float):
            parts[f"{prefix}{key}"] = np.array(value)
        elif not prefix and isinstance(value, Mapping):
            parts.update(parts_of(value, f"{prefix}{key}."))
    return parts


def _is_array(value: Any) -> bool:
    return hasattr(value, "ndim") and hasattr(value, "tolist") and not getattr(value, "is_nested", False)


def _is_scalars(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], str | int | float | np.generic)


def _shape(part: Any) -> tuple[int, ...]:
    return tuple(part.shape) if hasattr(part, "shape") else (len(part),)


def size_of(parts: Mapping[str, Any], most: int | None) -> int | None:
    """The number of samples in a batch that came without their positions. `most` is the loader's batch size."""
    shapes = [_shape(part) for part in parts.values()]
    if most is not None:
        # A part with one value a sample is the surest guide: sequences may have time as their first dimension.
        fitting = [shape for shape in shapes if shape and shape[0] <= most]
        lengths = {shape[0] for shape in fitting if len(shape) == 1} or {shape[0] for shape in fitting}
        return lengths.pop() if len(lengths) == 1 else None
    # Without a batch size, the data set yields either single samples or ready batches.
    if () in shapes:
        return 1
    ready = len(shapes) > 1 and len({shape[0] for shape in shapes}) == 1 and any(len(shape) > 1 for shape in shapes)
    return shapes[0][0] if ready else None


def columns_of(parts: Mapping[str, Any], size: int) -> dict[str, Any]:
    """The parts that have one value a sample. They are copies, since the app may change a batch in place."""
    shapes = ((size,), (size, 1), ()) if size == 1 else ((size,), (size, 1))
    return {key: copy_of(part) for key, part in parts.items() if _shape(part) in shapes}


def copy_of(part: Any) -> Any:
    """A flat copy: a list, or a tensor if it is on a GPU."""
    if not hasattr(part, "is_cpu"):
        return np.array(part, dtype=object).reshape(-1).tolist()
    if part.is_sparse:
        part = part.to_dense()
    if part.ndim != 1:
        part = part.reshape(-1)
    # Reading a tensor now would make the loop wait for its GPU.
    return part.tolist() if part.is_cpu else part.detach().clone()


def classes_in(target: Any, width: int | None, most: int) -> tuple[Any, int | None] | None:
    """The class of each sample in a loss's target, and the number of classes. More than `most` are tokens or pixels."""
    shape = target.shape
    if len(shape) > 2 or (shape and shape[0] > most):
        return None
    if len(shape) == 1 and target.is_cpu:
        return target.tolist(), width
    if len(shape) < 2 or shape[1] == 1:
        return copy_of(target), width
    # Rows hold one class each only if they are one-hot or probabilities.
    rows = target.detach() if target.is_floating_point() else target.float()
    if bool((rows.sum(1) - 1).abs().max() < 0.02):
        return copy_of(rows.argmax(1)), shape[1]
    return None


def one_hot_widths(parts: Mapping[str, Any], size: int) -> set[int]:
    """The widths of the parts that have a one-hot row a sample."""
    widths = set()
    for part in parts.values():
        shape = _shape(part)
        if len(shape) == 2 and shape[0] == size and shape[1] > 1:
            with suppress(TypeError, RuntimeError):
                if (part[0] != 0).sum() == 1 and (part.sum(1) == 1).all():
                    widths.add(shape[1])
    return widths


def sizes_beside_input(parts: Mapping[str, Any], size: int) -> dict[str, int]:
    """The number of values in each part but the model's input, taken to be the first with several a sample."""
    sizes = {key: math.prod(_shape(part)) for key, part in parts.items()}
    sizes.pop(next((key for key in sizes if sizes[key] > size), ""), None)
    return sizes


def values_of(column: Any) -> list[Any]:
    return column if isinstance(column, list) else list(column.tolist())


def positions_of(indices: Any) -> "array[int] | None":
    """The numbers of the samples that a sampler drew, if it drew several by number."""
    try:
        return array("q", indices if isinstance(indices, (list, range, array)) else indices.tolist())
    except (AttributeError, TypeError):
        return None


@dataclass(frozen=True, slots=True)
class BatchLayout:
    """Where the first batch of a pass had its columns. Going straight there is much cheaper than looking again."""

    kind: Any
    places: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, batch: Any, columns: Iterable[str]) -> "BatchLayout | None":
        if type(batch) not in (list, tuple, dict):
            return None
        keys = {str(key): key for key in (batch if isinstance(batch, dict) else range(len(batch)))}
        return cls(type(batch), tuple((name, keys[name]) for name in columns)) if keys.keys() >= set(columns) else None

    def columns(self, batch: Any, size: int) -> dict[str, Any] | None:
        """What `columns_of` gives for these places, or None if this batch is not that simple."""
        if type(batch) is not self.kind:
            return None
        columns = {}
        try:
            for name, key in self.places:
                part = batch[key]
                shape = part.shape
                if not part.is_cpu or shape not in ((size,), (size, 1)):
                    return None
                columns[name] = part.tolist() if len(shape) == 1 else part.flatten().tolist()
        except (LookupError, AttributeError, RuntimeError):
            return None
        return columns
