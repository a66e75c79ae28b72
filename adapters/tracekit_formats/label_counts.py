"""Clients' label counts, whatever file they come from: which targets are classes, and how splits are joined."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tracekit.errors import TracekitError
from tracekit.wording import listed
from tracekit_formats.names import are_serial, folded, label_in, split_of
from tracekit_formats.options import Document
from tracekit_formats.sheet import Sheet, is_number, number_in

log = logging.getLogger("tracekit")
UNSURE = frozenset({"none", "unknown"})
_NO_LABEL = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "missing"})
_DASHES = frozenset({"-", "–", "—", "."})
_MONEY = re.compile(r"[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b")
_FEW = 20


def client_with(name: str, counts: dict[str, int]) -> Document:
    return {"id": name, "volume": sum(counts.values()), "label_counts": counts}


def counts_by_row(matrix: NDArray[Any], labels: Sequence[str]) -> Iterator[dict[str, int]]:
    """Each row's counts by label, without the zeros."""
    for row in matrix:
        held = np.flatnonzero(row)
        yield dict(zip([labels[place] for place in held.tolist()], row[held].astype(np.int64).tolist(), strict=True))


def counted_labels(labels: list[Any]) -> dict[str, int] | None:
    """Samples by label, or None if these are not classes, but regression targets or sequences."""
    labels = [label[0] if isinstance(label, list) and len(label) == 1 else label for label in labels]
    if not all(isinstance(label, int | str) or (isinstance(label, float) and label.is_integer()) for label in labels):
        return None
    counts = Counter(label_in(label) if isinstance(label, str) else int(label) for label in labels)
    named: Counter[str] = Counter()
    for label in sorted(counts, key=lambda label: (isinstance(label, str), label)):
        named[str(label)] += counts[label]
    return dict(named)


def pooled(parts: Iterable[Mapping[str, int]]) -> Counter[str]:
    """The sum of these counts. A label with no samples stays in it."""
    total: Counter[str] = Counter()
    for counts in parts:
        for label, count in counts.items():
            total[label] += count
    return total


# Which targets are classes


def missing_labels(labels: Collection[str]) -> set[str]:
    """The names that mean no label. Among words `None` may be a grade, and beside `+` a dash is a test's result.

    >>> missing_labels(["mild", "None", "NA"]), missing_labels(["1", "None"])
    ({'NA'}, {'None'})
    """
    missing = {label for label in labels if label.lower() in _NO_LABEL}
    if not any(label.startswith("+") for label in labels):
        missing |= _DASHES.intersection(labels)
    unsure = {label for label in labels if label.lower() in UNSURE}
    if unsure and all(map(is_number, set(labels) - missing - unsure)):
        return missing | unsure
    return missing


def instead_of_classes(counts: Mapping[str, int]) -> str | None:
    """What targets with these numbers of samples are, if they are not classes.

    >>> instead_of_classes({"0": 2, "1": 1}), instead_of_classes({"250000": 1, "310000": 1})
    (None, 'measurements')
    """
    samples = sum(counts.values())
    if any(_is_list(label, counts) for label in counts):
        return "lists of labels"
    if len(counts) >= _FEW and len(counts) > 0.9 * samples:
        return "values that hardly ever repeat"
    numbers = (number_in(_MONEY.sub("", label).strip()) for label in counts)
    values = [value for value in numbers if value is not None]
    if 2 * len(values) <= len(counts):
        return "identifiers" if len(counts) == samples and are_serial(counts) else None
    if any(value % 1 for value in values) or any(map(_MONEY.search, counts)):
        return "measurements"
    return None if len(values) == 1 or _are_class_numbers(sorted(values), samples) else "measurements"


def _are_class_numbers(values: Sequence[float], samples: int) -> bool:
    """Whether these number the classes from about 0, or are a few codes that come up again and again."""
    step, times = Counter(high - low for low, high in pairwise(values)).most_common(1)[0]
    is_run = times > 2 and 2 * times >= len(values)
    if is_run and (step > 2 or (values[0] > 3 and len(values) > 5)):
        return False
    if -1 <= values[0] < 10 and values[-1] < max(100, 10 * len(values)):
        return True
    # More than a few small numbers could be ages.
    return 2 * len(values) <= samples and len(values) <= (_FEW if values[-1] > 120 and not is_run else 3)


def _is_list(label: str, labels: Collection[str]) -> bool:
    parts = [part for part in re.split(r"[\s|;,+/&]+", label.strip("[]{}()")) if part]
    if len(parts) < 2 or is_number(label):
        return False
    if re.search(r"[|;]|^[\[{(].*[\]})]$", label):
        return True
    # A name such as `sea lion` or `carcinoma, basal` is one label, unless its parts are labels too.
    if re.search(r",\S", label) or any(part.strip() in labels for part in label.split(",") if part != label):
        return True
    return all(part in labels for part in parts)


# Training and evaluation samples


def join_splits(sheet: Sheet, column: int, parts: dict[str, list[Document]]) -> list[Document]:
    """One list of clients, from those that each value of the split `column` has."""
    for value in parts:
        if not split_of(value):
            raise unknown_split(sheet.titles[column], value)
    held_out = [value for value in parts if split_of(value) == "evaluate"]
    # With no training rows beside them, these may be what the user picked to train on, or be `valid` in another sense.
    if len(held_out) == len(parts) and (sheet.filtered(column) or "test" not in map(folded, held_out)):
        return _added(list(parts.values()))
    if held_out:
        log.info("What is marked %s counts as evaluation samples.", listed(list(map(repr, held_out)), 5))
    return join_by_name(parts)


def unknown_split(title: str, value: str) -> TracekitError:
    return TracekitError(
        f"the column {title!r} splits the samples, but {value!r} is neither train nor test. Choose the training rows "
        f"with --where {title}=VALUE, or take all rows with --ignore-column."
    )


def join_by_name(parts: dict[str, list[Document]]) -> list[Document]:
    """One list of clients, from those of splits with names such as `train`, `val` and `test`."""
    training = _added([clients for name, clients in parts.items() if split_of(name) == "train"])
    held_out = [clients for name, clients in parts.items() if split_of(name) != "train"]
    return with_evaluation(training, held_out) if held_out else training


def with_evaluation(training: list[Document], parts: Sequence[list[Document]]) -> list[Document]:
    """The clients in `training`, with the counts of `parts` as their evaluation counts."""
    clients = {client["id"]: client for client in training}
    counted = any(client.get("volume") is not None for client in training)
    labelled = not counted or any(client.get("label_counts") for client in training)
    held_out = {client["id"]: client for client in _added(parts)}
    eval_labelled = labelled and any(client.get("label_counts") for client in held_out.values())
    # Whoever one side does not list has no samples there.
    for name in held_out:
        if name not in clients:
            clients[name] = {"id": name}
            if counted:
                clients[name].update(volume=0, label_counts={} if labelled else None)
    for name, client in clients.items():
        other = held_out.get(name, {"volume": 0, "label_counts": {}})
        stated = client.get("eval_volume")
        if stated is not None and name not in held_out:
            continue
        if stated not in (None, other.get("volume")):
            raise TracekitError(f"client {name!r} has {stated} evaluation samples, but also {other.get('volume')}.")
        client["eval_volume"] = other.get("volume")
        client["eval_label_counts"] = other.get("label_counts") if eval_labelled else None
    return list(clients.values())


def _added(parts: Sequence[list[Document]]) -> list[Document]:
    """Each client once, with the samples of all its entries. A count that one of them lacks is unknown."""
    if len(parts) == 1:
        return parts[0]
    clients: dict[str, Document] = {}
    for entry in chain.from_iterable(parts):
        client = clients.setdefault(entry["id"], entry)
        if client is not entry:
            volumes = [client.get("volume"), entry.get("volume")]
            counts: list[Any] = [client.get("label_counts"), entry.get("label_counts")]
            client["volume"] = None if None in volumes else client["volume"] + entry["volume"]
            client["label_counts"] = None if None in counts else dict(+pooled(counts))
    return list(clients.values())
