"""The labels behind an app's DataLoader, taken from the same part of a batch as the recorder would."""

from collections import Counter
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit_flower.probe.labels import MAX_LABELS, named_counts
from tracekit_flower.probe.pytorch import batches, targets

_CLASSIFICATION = {"kind": "classes", "width": MAX_LABELS}


class LabelReader:
    """Gives a batch's labels. Unless it is told their `key`, it chooses one with the first batch and keeps to it."""

    def __init__(self, key: str | None) -> None:
        self._told = key
        self.key: str | None = None
        self.problem: str | None = None

    def __call__(self, batch: Any) -> NDArray[Any] | None:
        parts = batches.parts_of(batch)
        columns = batches.columns_of(parts, batches.size_of(parts, collated=True) or 0)
        values = {key: batches.values_of(column) for key, column in columns.items()}
        if self.key is None:
            try:
                counts = targets.label_counts(values, list(parts), self._told, _CLASSIFICATION)
            except targets.NoLabelsError as error:
                self.problem = str(error)
                return None
            self.key = self._told if self._told in values else _key_with(counts, values)
        return np.asarray(values[self.key]) if self.key in values else None


def _key_with(counts: dict[str, int], values: dict[str, list[Any]]) -> str | None:
    matches = []
    for key, column in values.items():
        with suppress(ValueError, TypeError):
            if named_counts(Counter(column)) == counts:
                matches.append(key)
    # A column that only happens to have the same counts is not one that the recorder would choose on its own.
    for key in matches:
        with suppress(targets.NoLabelsError):
            targets.label_counts({key: values[key]}, list(values), None, _CLASSIFICATION)
            return key
    return matches[-1] if matches else None
