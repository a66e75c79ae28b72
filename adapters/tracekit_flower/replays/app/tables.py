"""The things in which apps hold one row a sample: arrays, lists, data frames, data sets and XGBoost's matrices."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

MOST_PARTS = 16
"""A longer list holds samples, and a shorter one the parts of something, such as inputs and labels."""


def length(value: Any) -> int | None:
    """How many rows `value` has, or None if it is no table."""
    kind = type(value)
    if kind is list:
        return len(value) if len(value) > MOST_PARTS else None
    if hasattr(kind, "num_row"):
        return int(value.num_row())
    if _is_from(value, "datasets") and kind.__name__ in ("Dataset", "Column"):
        return len(value)
    shape = value.shape if hasattr(kind, "shape") and hasattr(kind, "__getitem__") else None
    return shape[0] if isinstance(shape, tuple) and shape and isinstance(shape[0], int) else None


def take(table: Any, rows: NDArray[np.int64]) -> Any:
    """A table of the same kind with these rows."""
    if hasattr(table, "num_row"):
        return table.slice(rows)
    if hasattr(table, "iloc"):
        return table.iloc[rows].copy()
    if is_data_set(table):
        return table.select(rows, keep_in_memory=True)
    if isinstance(table, list):
        return [table[row] for row in rows.tolist()]
    return table[rows.tolist() if _is_from(table, "mlx", "datasets") else rows]


def columns(table: Any) -> Iterator[tuple[Any, Any]]:
    """What in a table may be one label a sample, each with its column's name or None."""
    if hasattr(table, "get_label"):
        yield "label", table.get_label()
    elif hasattr(table, "iloc") and hasattr(table, "columns"):
        yield from ((name, column.to_numpy()) for name, column in table.items())
    elif is_data_set(table):
        for name, feature in table.features.items():
            if type(feature).__name__ in ("Value", "ClassLabel"):
                yield name, table.with_format("arrow", columns=[name])[:][name].to_numpy()
    elif not hasattr(table, "tocsr") and _may_be_a_label(np.asarray(_plain(table[:1]))[0]):
        yield None, np.asarray(_plain(table))


def inputs(table: Any) -> Any:
    """A table's values as an array or a sparse matrix, or None if they may be only labels or positions."""
    if hasattr(table, "get_data"):
        return table.get_data()
    if hasattr(table, "tocsr"):
        return table
    if is_data_set(table):
        return np.array([repr(row) for row in table.with_format("arrow")[:].to_pylist()], object)
    if isinstance(table, list) and isinstance(table[0], str):
        table = np.array(table, object)
    values = np.asarray(_plain(table))
    if values.ndim == 1 and values.dtype.kind in "OSU":
        return values if len(set(values.tolist())) > len(values) / 2 else None
    if values.dtype.kind == "f" and (values != np.round(values)).any():
        return values
    return None if all(map(_may_be_a_label, values[:MOST_PARTS])) else values


def is_data_set(table: Any) -> bool:
    """Whether it is a Hugging Face data set."""
    return _is_from(table, "datasets") and hasattr(table, "select")


def holds_batches(table: Any) -> bool:
    """Whether it is a data set with only lists in its rows, as `Dataset.batch` makes."""
    return is_data_set(table) and all(hasattr(field.type, "value_type") for field in table.data.schema)


def class_names_of(table: Any, column: Any) -> list[str]:
    """The names that a data set has for the classes in this column."""
    features = table.features if _is_from(table, "datasets") and column is not None else {}
    return list(getattr(features.get(column), "names", ()))


def _plain(table: Any) -> Any:
    return table.detach().cpu() if hasattr(table, "detach") else table


def _may_be_a_label(row: Any) -> bool:
    """Whether a row is one value, or one-hot."""
    return np.size(row) == 1 or (np.ndim(row) == 1 and np.count_nonzero(row) == 1)


def _is_from(value: Any, *libraries: str) -> bool:
    return type(value).__module__.partition(".")[0] in libraries
