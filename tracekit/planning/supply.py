"""What the data set has to give, seen from the trace's labels."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.errors import TracekitError, check_type
from tracekit.format.columns import Ints
from tracekit.planning.fleet import Fleet
from tracekit.planning.labels import LabelMap, map_labels
from tracekit.planning.limits import MAX_SAMPLES, check_whole

Classes = tuple[Mapping[str, int], Mapping[str, int]]
_DEFAULT_CLASSES, _MOST_CLASSES = 10, 100_000


@dataclass(frozen=True, eq=False)
class Supply:
    """For each label, its class and that class's samples in each split. `None` never runs out."""

    labels: Sequence[str]
    classes: Sequence[str]
    train: Ints | None = None
    evaluate: Ints | None = None

    def reuse_note(self, needed: Ints) -> list[str]:
        """Say how many training samples are handed out more than once."""
        if self.train is None or not (over := np.maximum(needed - self.train, 0)).any():
            return []
        worst = int(np.argmax(needed / np.maximum(self.train, 1)))
        return [
            f"{over.sum():,} of the {needed.sum():,} training samples are used again, because the data set runs out "
            f"in {np.count_nonzero(over):,} of its classes ({self.classes[worst]!r} has {self.train[worst]:,}, and the "
            f"clients need {needed[worst]:,}). The label mixes still hold. --scale shrinks every client instead."
        ]


def check_classes(classes: Classes | None) -> None:
    """Refuse `classes` unless it is missing, or two mappings from names to numbers of samples."""
    if classes is None:
        return
    if len(classes) != 2 or not all(isinstance(split, Mapping) for split in classes):
        raise TracekitError("classes must be two dicts of samples by class name: for training, and for evaluation.")
    for name, count in (*classes[0].items(), *classes[1].items()):
        check_type("A name in classes", name, str)
        check_type(f"The samples of the class {name!r}", count, int)
        check_whole(f"The samples of the class {name!r}", count, 0, MAX_SAMPLES)


def find_supply(fleet: Fleet, classes: Classes | None, label_map: LabelMap) -> tuple[Supply, list[str]]:
    """Match the fleet's labels with `classes`. A fleet that has none takes the data set's. Also notes."""
    labels, notes = fleet.labels, []
    if label_map and (classes is None or not labels):
        why = "the data is made to fit the trace's labels" if labels else "the trace has no labels"
        notes.append(f"--label-map has no effect here: {why}.")
    if classes is None:
        most = np.nanmax(fleet.values["distinct_labels"], initial=_DEFAULT_CLASSES)
        labels = labels or [str(number) for number in range(int(min(most, _MOST_CLASSES)))]
        return Supply(labels, labels), notes
    if labels:
        mapping, shown = map_labels(labels, list(classes[0]), label_map)
        notes.append(shown)
    else:
        mapping = {name: name for name in classes[0]}
    train, evaluate = (np.array([split.get(name, 0) for name in mapping.values()], np.int64) for split in classes)
    if not train.any():
        raise TracekitError("The data set has no training samples of the trace's labels. Choose another with --data.")
    for label in np.flatnonzero(train[: len(labels)] < (fleet.counts.sum(axis=0) > 0)).tolist():
        raise TracekitError(
            f"The trace's label {labels[label]!r} maps to the class {mapping[labels[label]]!r}, which has no training "
            "samples. Give it another class with --label-map."
        )
    return Supply(list(mapping), list(mapping.values()), train, evaluate), notes
