"""The labels behind an app's DataLoader.

A replay deals out the stand-in data before the app computes any loss. So unlike the recorder, it goes by a part's name
and place.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.labels import MAX_LABELS
from tracekit_flower.recorder.client.pytorch import batches
from tracekit_flower.recorder.client.pytorch.targets import HINT, USUAL_NAMES, NoLabelsError, named_label_counts


class LabelReader:
    """Gives a batch's labels. Unless it is told their key, it chooses one with the first batch and keeps to it."""

    def __init__(self, told: str | None) -> None:
        self._told = told
        self.key: str | None = None
        self.problem: str | None = None

    def __call__(self, batch: Any, size: int) -> NDArray[Any] | None:
        parts = batches.parts_of(batch)
        values = {key: batches.values_of(column) for key, column in batches.columns_of(parts, size).items()}
        try:
            self.key = self.key or self._choose(values, list(parts))
        except NoLabelsError as error:
            self.problem = str(error)
        return np.asarray(values[self.key]) if self.key in values else None

    def _choose(self, values: dict[str, list[Any]], keys: list[str]) -> str:
        if self._told is not None:
            named_label_counts(values, keys, self._told)
            return self._told
        usual = [key for key in keys if key.rpartition(".")[2].lower() in USUAL_NAMES]
        if not usual and "1" in keys and {key.partition(".")[0] for key in keys} == {"0", "1"}:
            usual = ["1"]
        candidates = usual or [key for key in keys if key.partition(".")[0] != "0"]
        found = [key for key in candidates if _may_be_classes(values, key, bool(usual))]
        if len(found) > 1:
            raise NoLabelsError(f"the labels could be any of {found}; {HINT}")
        if not found:
            raise NoLabelsError(f"no part of the batches {keys} is clearly one class a sample; if one is, {HINT}")
        return found[0]


def _may_be_classes(values: dict[str, list[Any]], key: str, usual: bool) -> bool:
    try:
        counts = named_label_counts(values, (), key)
    except NoLabelsError:
        return False
    if usual and len(counts) <= len(values[key]) / 2:
        return True
    # Texts and file names are strings too, and ids are large numbers.
    return all(not isinstance(value, str | bytes) and value < MAX_LABELS for value in values[key])
