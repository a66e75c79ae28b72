"""`declare`: its keywords, and which client a declaration belongs to."""

import logging
import math
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

from tracekit.labels import MAX_NAME, count_labels, named_counts, plain, whole
from tracekit_flower import compat
from tracekit_flower.recorder.client.log import guarded, say

CUSTOM = "custom."  # Marks the app's own keywords among the declared fields.
LABEL_FIELDS = {"label_counts": "volume", "eval_label_counts": "eval_volume"}

# All copies of this package in one process share this state, since an app may import `declare` from an installed
# tracekit while a copy in its bundle does the recording.
_shared = sys.modules.setdefault("_tracekit_probe", ModuleType("_tracekit_probe"))
_lock = vars(_shared).setdefault("lock", threading.RLock())
_by_thread = vars(_shared).setdefault("preambles", weakref.WeakKeyDictionary())
_by_owner: dict[int, dict[str, Any]] = vars(_shared).setdefault("by_owner", {})
current_call: ContextVar[Any] = vars(_shared).setdefault("call", ContextVar("tracekit_call", default=None))
"""The RecordedCall that is running on this thread, or None."""


def declare(**values: Any) -> None:
    """Tell the recorder what it cannot infer about this client.

    Call it in the training or evaluation code, in `client_fn`, in a client's `__init__`, or at module level for values
    that all clients share. A value wins over an inferred one, and holds until it is declared again. A wrong value is
    logged and left out. In an app that is not recorded, nothing happens.

    Parameters
    ----------
    batch_size, epochs, accumulation, volume, eval_volume : int
    labels, eval_labels : list, array, tensor or series
        One label a sample. Only their counts are kept.
    label_counts, eval_label_counts : mapping
        Samples by label, in place of `labels` and `eval_labels`.
    optimizer : str or optimizer
    learning_rate : float
    **custom : bool, int, float or str
        Any other keyword is sent as it is.
    """
    with guarded("take in a declaration"):
        fields, problems = read(values)
        if call := current_call.get():
            call.declare(fields, problems)
        elif handling := compat.handling():
            # Nothing is recorded yet, but a `client_fn` may be about to record the client that it makes.
            _keep(handling[1], fields)
        else:
            for problem in problems:
                say(problem, logging.WARNING)
            client = compat.client_on_stack()
            if client is None:
                _declared_in(threading.current_thread()).add(fields)
            else:
                _keep(client, fields)


def read(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The profile fields that `declare`'s keywords give, and what was wrong with the others."""
    fields, problems = {}, []
    for keyword, value in values.items():
        if value is not None:
            row = KEYWORDS.get(keyword) or Keyword(_setting, field=CUSTOM + keyword)
            try:
                fields[row.field or keyword] = row.read(value)
            except (ValueError, TypeError, OverflowError) as error:
                problems.append(f"declare({keyword}=...) is left out: {error}.")
    for counts, volume in LABEL_FIELDS.items():
        total = sum(fields.get(counts, {}).values())
        if total > fields.get(volume, total):
            problems.append(
                f"declare({volume}=...) is left out: it is less than the number of labels declared with it."
            )
            fields[volume] = total
    return fields, problems


def _rate(value: Any) -> float:
    if not 0 <= float(value) < math.inf:
        raise ValueError("must be a finite number, 0 or more")
    return float(value)


def _setting(value: Any) -> bool | int | float | str:
    value = plain(value)
    if isinstance(value, str) and len(value) <= MAX_NAME:
        return value
    if isinstance(value, int | float) and math.isfinite(value) and (isinstance(value, float) or abs(value) < 2**63):
        return value
    raise ValueError(f"must be a finite number, a bool or a string of at most {MAX_NAME} characters")


def _optimizer(value: Any) -> Any:
    return _setting(value if isinstance(value, str) else getattr(value, "__name__", type(value).__name__))


def _refused(_: Any) -> None:
    raise ValueError("declare labels=..., and record with labels='distinct'")


class Keyword(NamedTuple):
    """One of `declare`'s own keywords."""

    read: Callable[[Any], Any]
    asked_for: str | None = None  # The phase after which the log asks for it, if it is unknown.
    field: str | None = None  # The profile's name for it, if that is another.


KEYWORDS = {
    "batch_size": Keyword(partial(whole, least=1), "train"),
    "epochs": Keyword(partial(whole, least=0), "train"),
    "accumulation": Keyword(partial(whole, least=1)),
    "volume": Keyword(partial(whole, least=0), "train"),
    "eval_volume": Keyword(partial(whole, least=0), "evaluate"),
    "labels": Keyword(count_labels, "train", "label_counts"),
    "eval_labels": Keyword(count_labels, "evaluate", "eval_label_counts"),
    "label_counts": Keyword(named_counts),
    "eval_label_counts": Keyword(named_counts),
    "optimizer": Keyword(_optimizer),
    "learning_rate": Keyword(_rate),
    "distinct_labels": Keyword(_refused),  # As a custom value this would get past the privacy level.
}


def declared_by(owner: Any) -> dict[str, Any]:
    """What was declared for a client, or under a context, before recording began."""
    return _by_owner.get(id(compat.unwrapped(owner)), {})


def _keep(owner: Any, fields: Mapping[str, Any]) -> None:
    if id(owner) not in _by_owner:
        weakref.finalize(owner, _by_owner.pop, id(owner), None)
    _by_owner.setdefault(id(owner), {}).update(fields)


@dataclass
class _ThreadDeclarations:
    """What a thread declares outside any client. It is over at the first message, and so spills into no later run."""

    fields: dict[str, Any] = field(default_factory=dict)
    trailing: dict[str, Any] = field(default_factory=dict)
    """Those declared after the thread's last `record`. They cannot be meant for a client still to come."""
    over: bool = False

    def add(self, fields: Mapping[str, Any]) -> None:
        self.fields.update(fields)
        self.trailing.update(fields)


def _declared_in(thread: threading.Thread) -> _ThreadDeclarations:
    with _lock:
        if thread not in _by_thread or _by_thread[thread].over:
            _by_thread[thread] = _ThreadDeclarations()
        return _by_thread[thread]


class EarlyDeclarations:
    """The declarations outside any client that apply to an object which is being recorded now."""

    def __init__(self) -> None:
        self._thread = _declared_in(threading.current_thread())
        self._fields = {**_declared_in(threading.main_thread()).fields, **self._thread.fields}
        self._thread.trailing.clear()
        # A `client_fn` that records its client does so for every message, and needs the declarations each time.
        self._once = compat.handling() is None

    def fields(self) -> dict[str, Any]:
        self._thread.over |= self._once
        return {**self._fields, **self._thread.trailing}
