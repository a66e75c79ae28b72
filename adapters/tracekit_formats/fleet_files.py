"""Fleets in files that are not tables: tracekit's JSON, counts by client, PFLlib's, LEAF's, the thesis's, and .npy."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import chain, starmap
from pathlib import Path
from typing import Any

import numpy as np

from tracekit.errors import TracekitError
from tracekit.format import limits
from tracekit.format.documents import loads
from tracekit_formats.client_tables import read_client_table
from tracekit_formats.label_counts import (
    client_with,
    counted_labels,
    counts_by_row,
    instead_of_classes,
    join_by_name,
    pooled,
)
from tracekit_formats.names import are_client_names, is_private, label_in, role_of, split_of
from tracekit_formats.options import Document, ImportOptions
from tracekit_formats.sheet import Row, Sheet, is_number, is_whole
from tracekit_formats.table_files import sheet_of
from tracekit_formats.table_kinds import read_table

log = logging.getLogger("tracekit")
_PFLLIB_KEY = "Size of samples for labels in clients"
_THESIS_KEYS = {
    "batch_size": "batch_size",
    "epochs": "local_epoch",
    "volume": "data_volume",
    "distinct_labels": "data_labels",
}


def read_json(path: Path, options: ImportOptions) -> Any:
    """The document in a JSON file, whose keys tell its layout. tracekit's own is left for validation to judge."""
    content = loads(path.read_bytes())
    foreign = isinstance(content, dict) and bool(content) and "clients" not in content
    if foreign and all(isinstance(entry, dict) and "data_volume" in entry for entry in content.values()):
        return _read_thesis(content, options)
    if options.data is not None:
        raise TracekitError("--data is only for the thesis's client file, and this is not one.")
    if not isinstance(content, dict):
        return content
    if foreign and _is_count_map(content):
        return _read_count_map(content, options)
    if options.client_column or options.label_column or options.count_column or options.ignore_columns:
        log.info("%s has no columns, so the options that name one do not apply to it.", path)
    if _PFLLIB_KEY in content:
        return _read_pfllib(content)
    if "users" in content:
        return _read_leaf(content, options)
    if not get_close_matches("clients", [key.lower() for key in content], 1):
        raise TracekitError(
            "it has neither the key `clients`, as tracekit's JSON does, nor `users`, as LEAF's does, "
            "and it is not PFLlib's config.json, {client: count} or {client: {label: count}}."
        )
    return content


def read_npy(path: Path) -> Document:
    """The clients in a matrix of counts, with a row for each client and a column for each label."""
    try:
        matrix = np.asarray(np.lib.format.open_memmap(path, "r"))
    except Exception as error:  # The header is parsed as Python, which fails in many ways.
        raise TracekitError(f"it is not an .npy file of plain numbers ({error}). Pickles are never loaded.") from None
    if matrix.ndim != 2 or matrix.dtype.kind not in "iuf" or not matrix.size:
        raise TracekitError(f"it holds {matrix.dtype} of shape {matrix.shape}. It needs counts: clients by labels.")
    limits.require("the matrix", len(matrix), limits.CLIENTS, "rows")
    limits.require("the matrix", matrix.shape[1], limits.CLIENTS, "columns")
    step = max(1, 2**22 // matrix.shape[1])
    for start in range(0, len(matrix), step):
        wrong = np.argwhere(~is_whole(matrix[start : start + step].astype(float)))
        if len(wrong):
            row, column = start + wrong[0][0], wrong[0][1]
            raise TracekitError(
                f"row {row}, column {column} holds {matrix[row, column]}, which is not a count. "
                "For shares, use a CSV file with a column `total`."
            )
    counts = counts_by_row(matrix, [str(label) for label in range(matrix.shape[1])])
    return {"clients": [client_with(str(number), held) for number, held in enumerate(counts)]}


# Counts by client


def _is_count_map(content: dict[str, Any]) -> bool:
    """Whether it is `{client: count}` or `{client: {label: count}}`, perhaps with a level of splits."""
    if all(type(entry) is int for entry in content.values()):
        return True
    if not all(isinstance(entry, dict) for entry in content.values()):
        return False
    if splits := _by_split(content):
        return any(splits.values()) and all(_is_count_map(part) for part in splits.values() if part)
    values = (value for entry in content.values() for value in entry.values())
    return any(isinstance(value, int | float | str) and is_number(str(value)) for value in values)


def _by_split(content: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]] | None:
    """`content` with the splits as its outer keys, if one of its first two levels has splits."""
    for each in (content, _turned(content)):
        splits = set(map(split_of, each))
        if "train" in splits and None not in splits:
            return each
    return None


def _turned(content: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    turned: dict[str, dict[str, Any]] = {}
    for outer, entry in content.items():
        for inner, value in entry.items():
            turned.setdefault(inner, {})[outer] = value
    return turned


def _read_count_map(content: dict[str, Any], options: ImportOptions) -> Document:
    """The clients in a count map, whose levels may come in any order that their keys show."""
    if not all(isinstance(entry, dict) for entry in content.values()):
        return read_table(_sheet(["id", "volume"], ([name, str(count)] for name, count in content.items()), options))
    if splits := _by_split(content):
        parts = {split: _read_count_map(part, options)["clients"] for split, part in splits.items() if part}
        return {"clients": join_by_name(parts)}
    turned = _turned(content)
    inner_are_clients = are_client_names(turned) and not are_client_names(content) and not any(map(role_of, turned))
    # Options call the outer keys `id`.
    if options.label_column == "id" or inner_are_clients:
        log.info("Its outer keys are taken for labels, and its inner ones for clients.")
        return _read_counts(turned, replace(options, label_column=None))
    return _read_counts(content, options)


def _read_counts(content: dict[str, dict[str, Any]], options: ImportOptions) -> Document:
    """`{client: {label: count}}`. Named keys that most clients have may be totals or speeds, so they make a table."""
    keys = Counter(key for entry in content.values() for key in entry)
    common = [key for key, holders in keys.items() if 2 * holders > len(content) and not is_number(key)]
    if not common and not (options.ignore_columns or options.keep_columns or options.count_column):
        return {"clients": [_counted(name, entry.items()) for name, entry in content.items()]}
    absent = {key: "" if role_of(key) else "0" for key in keys}
    rows = ([name, *map(str, (absent | entry).values())] for name, entry in content.items())
    options = replace(options, decimal=".")
    may_be_people = any(is_private(key) or role_of(key) in ("label", "client") for key in keys)
    if options.client_column or options.label_column or may_be_people:
        return read_table(_sheet(["id", *keys], rows, options))
    return read_client_table(_sheet(["client", *keys], rows, replace(options, client_column="client")))


def _sheet(titles: list[str], rows: Iterable[list[str]], options: ImportOptions) -> Sheet:
    return sheet_of(starmap(Row, enumerate(chain([titles], rows), 1)), options)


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


# Other projects' layouts


def _read_pfllib(content: dict[str, Any]) -> Document:
    held = content[_PFLLIB_KEY]
    if not isinstance(held, list) or not all(
        isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs) for pairs in held
    ):
        raise TracekitError(f"in PFLlib's layout, `{_PFLLIB_KEY}` has a list of [label, count] for each client.")
    stated = content.get("num_clients", len(held))
    if label_in(str(stated)) != str(len(held)):
        raise TracekitError(f"it has counts for {len(held):,} clients, but `num_clients` is {stated!r}.")
    log.info("PFLlib counts a client's samples before it sets some aside for testing. All count as training samples.")
    return {"clients": [_counted(str(number), pairs) for number, pairs in enumerate(held)]}


def _read_leaf(content: dict[str, Any], options: ImportOptions) -> Document:
    users, data, sizes = content["users"], content.get("user_data", {}), content.get("num_samples")
    if not (isinstance(users, list) and isinstance(data, dict) and all(isinstance(user, str | int) for user in users)):
        raise TracekitError("in LEAF's layout, `users` is a list of names and `user_data` an object.")
    if sizes is not None and not (isinstance(sizes, list) and len(sizes) == len(users)):
        raise TracekitError(f"`num_samples` must have one number for each of its {len(users):,} users.")
    if sizes is not None and not data:
        return {"clients": [{"id": str(user), "volume": size} for user, size in zip(users, sizes, strict=True)]}
    clients: list[Document] = []
    for place, user in enumerate(map(str, users)):
        labels = data[user].get("y") if isinstance(data.get(user), dict) else None
        if not isinstance(labels, list):
            raise TracekitError(f"`user_data` has no list `y` for the user {user!r}.")
        if sizes is not None and sizes[place] != len(labels):
            raise TracekitError(
                f"the user {user!r} has {len(labels):,} labels, but `num_samples` says {sizes[place]!r}."
            )
        clients.append({"id": user, "volume": len(labels), "label_counts": counted_labels(labels)})
    counts = [client["label_counts"] for client in clients]
    if None in counts:
        log.info("Its targets are not classes, so only the volumes are kept.")
    else:
        kind = instead_of_classes(pooled(counts))
        if not kind or "y" in (options.keep_columns or ()):
            return {"clients": clients}
        log.info("Its targets are %s, so only the volumes are kept. For classes, pass --keep-column y.", kind)
    return {"clients": [client | {"label_counts": None} for client in clients]}


def _read_thesis(content: dict[str, Any], options: ImportOptions) -> Document:
    """The client file of Nygård's thesis. Its label counts come from indices into the data set that --data names."""
    clients = [
        {"id": name} | {ours: entry.get(theirs) for ours, theirs in _THESIS_KEYS.items()}
        for name, entry in content.items()
    ]
    if options.data is None:
        log.info("It has only each client's number of labels. For exact counts, name its data set with --data.")
        return {"clients": clients}
    from tracekit_torch import Setup, load_data

    if str(options.data) == "synthetic":
        raise TracekitError("its indices point into a real data set, so --data cannot be synthetic.")
    data = load_data(Setup(str(options.data), "mlp"))
    size = len(data.train_targets)
    for client, (name, entry) in zip(clients, content.items(), strict=True):
        indices = entry.get("idxs")
        if not (isinstance(indices, list) and all(type(index) is int and 0 <= index < size for index in indices)):
            raise TracekitError(f"the `idxs` of client {name} do not all lie in {data.name}'s {size:,} samples.")
        counts = counted_labels(data.train_targets[indices].tolist()) or {}
        if client["distinct_labels"] not in (None, len(counts)):
            raise TracekitError(
                f"client {name} has {client['distinct_labels']} labels, but its indices give {len(counts)} in "
                f"{data.name}, so they point into another data set. The thesis used cifar10."
            )
        client.update(client_with(name, counts), distinct_labels=None)
    return {"clients": clients, "run": {"dataset": data.name}}
