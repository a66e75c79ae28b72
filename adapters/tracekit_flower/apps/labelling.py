"""The labels behind an app's DataLoader, taken from the same part of a batch as the recorder would."""

from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit_flower.probe.labels import MAX_LABELS
from tracekit_flower.probe.pytorch import batches, targets

_CLASSIFICATION = {"kind": "classes", "width": MAX_LABELS}


class LabelReader:
    """Gives a batch's labels. Unless it is told their key, it chooses one with the first batch and keeps to it."""

    def __init__(self, told: str | None) -> None:
        self._told = told
        self.key: str | None = None
        self.problem: str | None = None

    def __call__(self, batch: Any, size: int) -> NDArray[Any] | None:
        parts = batches.parts_of(batch)
        values = {key: batches.values_of(column) for key, column in batches.columns_of(parts, size).items()}
        self.key = self.key or self._choose(values, list(parts))
        return np.asarray(values[self.key]) if self.key in values else None

    def _choose(self, values: dict[str, list[Any]], keys: list[str]) -> str | None:
        try:
            targets.label_counts(values, keys, self._told, _CLASSIFICATION)
        except targets.NoLabelsError as error:
            self.problem = str(error)
            return None
        # The recorder gives counts and not their key, which is the one that passes on its own.
        for key in values:
            with suppress(targets.NoLabelsError):
                targets.label_counts({key: values[key]}, keys, self._told, _CLASSIFICATION)
                return key
        return None
