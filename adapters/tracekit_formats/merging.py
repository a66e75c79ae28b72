"""Several files' parts of one trace, put together."""

import logging
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from tracekit.errors import TracekitError
from tracekit_formats.names import split_of, splits_in
from tracekit_formats.options import Document
from tracekit_formats.splits import with_evaluation

log = logging.getLogger("tracekit")
_KEYS = {"clients": ("id", "phase"), "rounds": ("round",), "changes": ("round",)}


def merged_files(paths: Sequence[Path], documents: Sequence[Document], held_out: Collection[Path]) -> Document:
    """One trace. The counts in the files `held_out`, or else in those named like `test.csv`, are for evaluation."""
    counting = [path for path, document in zip(paths, documents, strict=True) if _has(document, "volume")]
    if lacking := [path for path in held_out if path not in counting]:
        raise TracekitError(f"--evaluation: {lacking[0]} has no counts of samples.")
    if not held_out:
        split_already = {path for path, document in zip(paths, documents, strict=True) if _has(document, "eval_volume")}
        held_out = [path for path in counting if path not in split_already and _named_for_evaluation(path, counting)]
    if not held_out:
        return _merged(documents)
    log.info("Took the counts in %s for those of evaluation samples.", ", ".join(map(str, held_out)))
    evaluation, rest = [], []
    for path, document in zip(paths, documents, strict=True):
        if path in held_out:
            evaluation.append(document["clients"])
        rest.append(document | {"clients": []} if path in held_out else document)
    result = _merged(rest)
    return result | {"clients": with_evaluation(result["clients"], evaluation)}


def _has(document: Document, field: str) -> bool:
    return any(client.get(field) is not None for client in document["clients"])


def _named_for_evaluation(path: Path, paths: Sequence[Path]) -> bool:
    """Whether its name or its folder's says so, and that of another file does not."""
    if any(splits_in(each.stem) != splits_in(path.stem) for each in paths):
        return splits_in(path.stem) - set.intersection(*(splits_in(each.stem) for each in paths)) == {"evaluate"}
    return split_of(path.parent.name) == "evaluate" and any(split_of(each.parent.name) == "train" for each in paths)


def _merged(documents: Sequence[Document]) -> Document:
    """Clients are matched by id and rounds by number. Each value may be given by several files only if they agree."""
    result: Document = {}
    for document in documents:
        result = _merge(result, document, "")
    return result | {"rounds": sorted(result.get("rounds", []), key=lambda entry: entry["round"])}


def _merge(old: Any, new: Any, place: str, name: str = "") -> Any:
    if old is None or new is None:
        return new if old is None else old
    if isinstance(old, dict) and name not in ("label_counts", "eval_label_counts"):
        return {key: _merge(old.get(key), new.get(key), f"{place} {key}", key) for key in {**old, **new}}
    if isinstance(old, list) and name in _KEYS:
        entries = {tuple(entry.get(key) for key in _KEYS[name]): entry for entry in old}
        for entry in new:
            key = tuple(entry.get(key) for key in _KEYS[name])
            entries[key] = _merge(entries.get(key), entry, f"{place} {key[0]!r}:")
        return list(entries.values())
    if old != new and repr(old) != repr(new) and name != "source":
        advice = " If one holds evaluation samples, give it as --evaluation FILE." * (
            name in ("volume", "label_counts")
        )
        raise TracekitError(f"The files disagree about{place} is {old!r} in one and {new!r} in another.{advice}")
    return old
