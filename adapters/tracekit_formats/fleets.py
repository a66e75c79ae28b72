"""Fleets in JSON: counts by client, PFLlib's and LEAF's files, and the client file of Nygård's thesis."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from tracekit.errors import TracekitError
from tracekit_formats.cells import Row
from tracekit_formats.classes import instead_of_classes
from tracekit_formats.holdings import read_holdings
from tracekit_formats.layouts import read_table
from tracekit_formats.matrices import client_with
from tracekit_formats.names import is_private, label_in, name_clients, role_of, split_of
from tracekit_formats.numbers import is_number
from tracekit_formats.options import Document, Options
from tracekit_formats.sheets import read_sheet
from tracekit_formats.splits import added, with_evaluation

log = logging.getLogger("tracekit")
PFLLIB_KEY = "Size of samples for labels in clients"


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


def is_count_map(content: dict[str, Any]) -> bool:
    """Whether it is `{client: count}` or `{client: {label: count}}`, perhaps with a level of splits."""
    if all(type(entry) is int for entry in content.values()):
        return bool(content)
    if not all(isinstance(entry, dict) for entry in content.values()):
        return False
    if _are_splits(content):
        return any(content.values()) and all(is_count_map(part) for part in content.values() if part)
    if _are_splits(turned := _turned(content)):
        return is_count_map(turned)
    values = (value for entry in content.values() for value in entry.values())
    return any(isinstance(value, int | float | str) and is_number(str(value)) for value in values)


def _are_splits(content: dict[str, Any]) -> bool:
    splits = {split_of(key) for key in content}
    return "train" in splits and None not in splits and all(isinstance(part, dict) for part in content.values())


def _turned(content: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    turned: dict[str, dict[str, Any]] = {}
    for outer, entry in content.items():
        for inner, value in entry.items():
            turned.setdefault(inner, {})[outer] = value
    return turned


def read_count_map(content: dict[str, Any], options: Options) -> Document:
    """The levels may come in any order that their keys show. The outer keys are the column `id`."""
    if not all(isinstance(entry, dict) for entry in content.values()):
        rows = [["id", "volume"], *([name, str(count)] for name, count in content.items())]
        return read_table(read_sheet((Row(*row) for row in enumerate(rows, 1)), None, options))
    turned = _turned(content)
    for by_split in filter(_are_splits, (content, turned)):
        parts = {split: read_count_map(part, options)["clients"] for split, part in by_split.items() if part}
        training = added([clients for split, clients in parts.items() if split_of(split) == "train"])
        held_out = [clients for split, clients in parts.items() if split_of(split) != "train"]
        return {"clients": with_evaluation(training, held_out) if held_out else training}
    if options.label_column == "id" or (
        name_clients(turned) and not name_clients(content) and not any(map(role_of, turned))
    ):
        log.info("Its outer keys are taken for labels, and its inner ones for clients.")
        return _read_counts(turned, replace(options, label_column=None))
    return _read_counts(content, options)


def _read_counts(content: dict[str, dict[str, Any]], options: Options) -> Document:
    """Named keys that most clients have are read as a table's columns, since they may be totals or speeds too."""
    keys = Counter(key for entry in content.values() for key in entry)
    common = [key for key, holders in keys.items() if 2 * holders > len(content) and not is_number(key)]
    if not common and not (options.ignore_columns or options.keep_columns or options.count_column):
        return {"clients": [_counted(name, entry.items()) for name, entry in content.items()]}
    absent = ["" if role_of(key) else "0" for key in keys]
    rows = (
        Row(line, [name, *(str(entry.get(key, blank)) for key, blank in zip(keys, absent, strict=True))])
        for line, (name, entry) in enumerate(content.items(), 2)
    )
    # Entries with an age, a label or a site may be people.
    if (
        options.client_column
        or options.label_column
        or any(is_private(key) or role_of(key) in ("label", "client") for key in keys)
    ):
        return read_table(read_sheet(chain([Row(1, ["id", *keys])], rows), None, replace(options, decimal=".")))
    header = Row(1, ["client", *keys])
    return read_holdings(read_sheet(chain([header], rows), None, replace(options, client_column="client", decimal=".")))


def read_pfllib(content: dict[str, Any]) -> Document:
    held = content[PFLLIB_KEY]
    if not isinstance(held, list) or not all(
        isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs) for pairs in held
    ):
        raise TracekitError(f"in PFLlib's layout, `{PFLLIB_KEY}` has a list of [label, count] for each client.")
    if label_in(str(content.get("num_clients", len(held)))) != str(len(held)):
        raise TracekitError(
            f"it has counts for {len(held):,} clients, but `num_clients` is {content['num_clients']!r}."
        )
    log.info("PFLlib counts a client's samples before it sets some aside for testing. All count as training samples.")
    return {"clients": [_counted(str(number), pairs) for number, pairs in enumerate(held)]}


def _counted(name: str, pairs: Iterable[Sequence[Any]]) -> Document:
    counts: dict[str, int] = {}
    for key, count in pairs:
        label = label_in(str(key))
        if type(count) not in (int, float) or count < 0 or count % 1:
            raise TracekitError(f"client {name!r} has {count!r} of the label {label!r}, which is not a count.")
        if label in counts:
            raise TracekitError(f"client {name!r} has more than one count of the label {label!r}. Remove one.")
        counts[label] = int(count)
    return client_with(name, {label: count for label, count in counts.items() if count})


def read_leaf(content: dict[str, Any], options: Options) -> Document:
    users, data, sizes = content["users"], content.get("user_data", {}), content.get("num_samples")
    if not (isinstance(users, list) and isinstance(data, dict) and all(isinstance(user, str | int) for user in users)):
        raise TracekitError("in LEAF's layout, `users` is a list of names and `user_data` an object.")
    if sizes is not None and not (isinstance(sizes, list) and len(sizes) == len(users)):
        raise TracekitError(f"`num_samples` must have one number for each of its {len(users):,} users.")
    clients = []
    for place, user in enumerate(map(str, users)):
        labels = data[user].get("y") if isinstance(data.get(user), dict) else None
        if not isinstance(labels, list):
            if data or sizes is None:
                raise TracekitError(f"`user_data` has no list `y` for the user {user!r}.")
            clients.append({"id": user, "volume": sizes[place]})
            continue
        if sizes is not None and sizes[place] != len(labels):
            raise TracekitError(
                f"the user {user!r} has {len(labels):,} labels, but `num_samples` says {sizes[place]!r}."
            )
        clients.append({"id": user, "volume": len(labels), "label_counts": counted_labels(labels)})
    held: Counter[str] = Counter()
    for client in clients:
        held.update(client.get("label_counts"))
    if data and any(client["label_counts"] is None for client in clients):
        log.info("Its targets are not classes, so only the volumes are kept.")
        clients = [client | {"label_counts": None} for client in clients]
    elif "y" not in (options.keep_columns or ()) and (kind := instead_of_classes(held)):
        log.info("Its targets are %s, so only the volumes are kept. For classes, pass --keep-column y.", kind)
        clients = [client | {"label_counts": None} for client in clients]
    return {"clients": clients}


def is_thesis_file(content: dict[str, Any]) -> bool:
    return bool(content) and all(isinstance(entry, dict) and "data_volume" in entry for entry in content.values())


def read_thesis(content: dict[str, Any], options: Options) -> Document:
    fields = {
        "batch_size": "batch_size",
        "epochs": "local_epoch",
        "volume": "data_volume",
        "distinct_labels": "data_labels",
    }
    clients = [
        {"id": name} | {ours: entry.get(theirs) for ours, theirs in fields.items()} for name, entry in content.items()
    ]
    if options.data is None:
        log.info("It has only each client's number of labels. For exact counts, name its data set with --data.")
        return {"clients": clients}
    from tracekit_torch import Setup, load_data

    if str(options.data) == "synthetic":
        raise TracekitError("its indices point into a real data set, so --data cannot be synthetic.")
    data = load_data(Setup(str(options.data), "mlp"))
    for client, entry in zip(clients, content.values(), strict=True):
        indices, size = entry.get("idxs"), len(data.train_targets)
        if not (isinstance(indices, list) and all(type(index) is int and 0 <= index < size for index in indices)):
            raise TracekitError(
                f"the `idxs` of client {client['id']} do not all lie in {data.name}'s {size:,} samples."
            )
        counts = counted_labels(data.train_targets[indices].tolist()) or {}
        if client["distinct_labels"] not in (None, len(counts)):
            raise TracekitError(
                f"client {client['id']} has {client['distinct_labels']} labels, but its indices give {len(counts)} in "
                f"{data.name}, so they point into another data set. The thesis used cifar10."
            )
        client.update(client_with(client["id"], counts), distinct_labels=None)
    return {"clients": clients, "run": {"dataset": data.name}}
