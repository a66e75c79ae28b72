"""Several files' parts of one trace, put together."""

from collections.abc import Sequence
from typing import Any

from tracekit.errors import TracekitError
from tracekit_formats.options import Document

_KEYS = {"clients": ("id", "phase"), "rounds": ("round",), "changes": ("round",)}


def merged(documents: Sequence[Document]) -> Document:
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
        raise TracekitError(f"The files disagree about{place} is {old!r} in one and {new!r} in another.")
    return old
