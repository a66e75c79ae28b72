"""Which class of the data set stands for each label of the trace, and how many samples it has."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tracekit.errors import TracekitError, check_type
from tracekit.format.columns import Ints
from tracekit.planning.fleet import Fleet, label_key
from tracekit.planning.limits import MAX_SAMPLES, check_whole

Classes = tuple[Mapping[str, int], Mapping[str, int]]
LabelMap = Mapping[str, str] | str | None
_DEFAULT_CLASSES, _MOST_CLASSES = 10, 100_000
_SHOWN = 12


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


def map_labels(labels: Sequence[str], classes: Sequence[str], given: LabelMap) -> tuple[dict[str, str], str]:
    """A class of its own for each label, and a note that shows the mapping."""
    if isinstance(given, str) and given.strip().lower() == "order":
        if len(labels) > len(classes):
            raise TracekitError(_too_many(labels, classes))
        mapping, how = dict(zip(labels, classes, strict=False)), "in order"
    else:
        pairs = _pairs(given or {}, labels, classes)
        rest = [label for label in labels if label not in pairs]
        found, how = _by_name(rest, classes), "by name"
        if len(found) < len(rest) and len(numbered := _by_number(rest, classes)) > len(found):
            found, how = numbered, "by number"
        if len(found) < len(rest):
            raise TracekitError(_unmatched([label for label in rest if label not in found], labels, classes))
        mapping = {label: pairs[label] if label in pairs else found[label] for label in labels}
        how = how if not pairs else f"as given, and else {how}" if rest else "as given"
    for name, uses in Counter(mapping.values()).items():
        if uses > 1:
            sharing = _listed([repr(label) for label in labels if mapping[label] == name])
            raise TracekitError(
                f"The labels {sharing} would all become the class {name!r}. Give each a class of its own with "
                "--label-map LABEL=CLASS,... or --label-map order."
            )
    shown = _listed([f"{label} → {name}" for label, name in mapping.items()])
    return mapping, f"Labels map to the data set's classes {how}: {shown}."


def _by_name(labels: Sequence[str], names: Sequence[str]) -> dict[str, str]:
    keys = [label_key(name) for name in names]
    uses, exact = Counter(keys), set(names)
    alike = {key: name for key, name in zip(keys, names, strict=True) if uses[key] == 1}
    found = {label: label if label in exact else alike.get(label_key(label)) for label in labels}
    return {label: name for label, name in found.items() if name is not None}


def _by_number(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    keys = {label: label_key(label) for label in labels}
    return {label: classes[key] for label, key in keys.items() if isinstance(key, int) and 0 <= key < len(classes)}


def _pairs(given: Mapping[str, str] | str, labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    if isinstance(given, str):
        parts = [part.rpartition("=") for part in given.split(",") if part.strip()]
        if not all(sign for _, sign, _ in parts):
            raise TracekitError(f"--label-map takes pairs such as cat=3,dog=5, or the word order, not {given!r}.")
        typed = [(left.strip(), right.strip()) for left, _, right in parts]
    else:
        typed = [(str(left), str(right)) for left, right in given.items()]
    rights = [right for _, right in typed]
    sources = _by_name([left for left, _ in typed], labels)
    targets = _by_number(rights, classes) | _by_name(rights, classes)
    pairs: dict[str, str] = {}
    for left, right in typed:
        if left not in sources:
            raise TracekitError(f"--label-map: the trace has no label {left!r}. Its labels are {_listed(labels)}.")
        if right not in targets:
            raise TracekitError(f"--label-map: the data set has no class {right!r}. It has {_listed(classes)}.")
        if pairs.setdefault(sources[left], targets[right]) != targets[right]:
            raise TracekitError(f"--label-map gives the label {left!r} two classes. Keep one of them.")
    return pairs


def _too_many(labels: Sequence[str], classes: Sequence[str]) -> str:
    return (
        f"The trace has {len(labels):,} labels, but the data set has only {len(classes):,} classes. "
        "Choose a data set with more, or --data synthetic, which has any number."
    )


def _unmatched(lost: Sequence[str], labels: Sequence[str], classes: Sequence[str]) -> str:
    if len(labels) > len(classes):
        return _too_many(labels, classes)
    return (
        f"These labels of the trace match no class of the data set, by name or by number: {_listed(lost)}. "
        f"Its classes are {_listed(classes)}. Pass --label-map LABEL=CLASS,... or --label-map order, "
        "or use --data synthetic with the built-in workload."
    )


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
    return ", ".join(name if name.isprintable() else repr(name) for name in names[:_SHOWN]) + more
