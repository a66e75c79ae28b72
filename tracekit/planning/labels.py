"""Which class of the data set stands for which label of the trace."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from tracekit.errors import TracekitError

LabelMap = Mapping[str, str] | str | None
_NUMBER = re.compile(r"(?:(?:class|label)[ _-]?)?(-?\d{1,18})(?:\.0*)?")
_SHOWN = 12


def _key(name: str) -> int | str:
    """What a name is compared by: its number if it is one ("3", "3.0", "class3"), else its text in any case."""
    text = unicodedata.normalize("NFKC", name).strip().casefold()
    number = _NUMBER.fullmatch(text)
    return int(number[1]) if number else text


def label_order(labels: Iterable[str]) -> list[str]:
    """Numbers by value, then names alphabetically.

    >>> label_order(["dog", "10", "Cat", "2.0"])
    ['2.0', '10', 'Cat', 'dog']
    """
    return sorted(labels, key=lambda label: (isinstance(key := _key(label), str), key, label))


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
    keys = [_key(name) for name in names]
    uses, exact = Counter(keys), set(names)
    alike = {key: name for key, name in zip(keys, names, strict=True) if uses[key] == 1}
    found = {label: label if label in exact else alike.get(_key(label)) for label in labels}
    return {label: name for label, name in found.items() if name is not None}


def _by_number(labels: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    keys = {label: _key(label) for label in labels}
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
