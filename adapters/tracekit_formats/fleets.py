"""Fleets in other projects' JSON: LEAF's data files, and the client file of Nygård's thesis."""

import logging
from collections import Counter
from typing import Any

from tracekit.errors import TracekitError
from tracekit_formats.matrices import client_with
from tracekit_formats.names import label_name
from tracekit_formats.options import Document, Options

log = logging.getLogger("tracekit")


def counted_labels(labels: list[Any]) -> dict[str, int] | None:
    """Samples by label, or None if these are not classes, but regression targets or sequences."""
    labels = [label[0] if isinstance(label, list) and len(label) == 1 else label for label in labels]
    if not all(isinstance(label, int | str) or (isinstance(label, float) and label.is_integer()) for label in labels):
        return None
    counts = Counter(label_name(label) if isinstance(label, str) else int(label) for label in labels)
    named: Counter[str] = Counter()
    for label in sorted(counts, key=lambda label: (isinstance(label, str), label)):
        named[str(label)] += counts[label]
    return dict(named)


def read_leaf(content: dict[str, Any]) -> Document:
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
    if data and any(client["label_counts"] is None for client in clients):
        log.info("Its targets are not classes, so only the volumes are kept.")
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
