"""`declare`, and which client a declaration belongs to."""

import logging
import math
import threading
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracekit.labels import MAX_NAME, count_labels, named_counts, plain, whole
from tracekit_flower import compat
from tracekit_flower.recorder.client import shared
from tracekit_flower.recorder.client.notes import guarded, say
from tracekit_flower.recorder.client.profiles import CUSTOM, LABEL_FIELDS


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
        if (call := shared.current_call.get()) is not None:
            call.declare(*read(values))
            return
        fields, problems = read(values)
        if handling := compat.handling():
            # Nothing is recorded yet, but a `client_fn` may be about to record the client that it makes.
            _keep(handling[1], fields)
            return
        for problem in problems:
            say(problem, logging.WARNING)
        if (client := compat.client_on_stack()) is None:
            _preamble(threading.current_thread()).add(fields)
        else:
            _keep(client, fields)


def _keep(owner: Any, fields: Mapping[str, Any]) -> None:
    if id(owner) not in shared.by_owner:
        weakref.finalize(owner, shared.by_owner.pop, id(owner), None)
    shared.by_owner.setdefault(id(owner), {}).update(fields)


def declared_by(owner: Any) -> dict[str, Any]:
    """What was declared for a client, or under a context, before recording began."""
    return shared.by_owner.get(id(compat.unwrapped(owner)), {})


@dataclass
class Preamble:
    """What a thread declares at large. It is over at the first message, and so never spills into a later run."""

    fields: dict[str, Any] = field(default_factory=dict)
    trailing: dict[str, Any] = field(default_factory=dict)
    """Those declared after the thread's last `record`. They cannot be meant for a client still to come."""
    over: bool = False

    def add(self, fields: Mapping[str, Any]) -> None:
        self.fields.update(fields)
        self.trailing.update(fields)


def _preamble(thread: threading.Thread) -> Preamble:
    with shared.lock:
        if thread not in shared.preambles or shared.preambles[thread].over:
            shared.preambles[thread] = Preamble()
        preamble: Preamble = shared.preambles[thread]
    return preamble


class Claim:
    """One recorded object's share of the declarations that were made at large."""

    def __init__(self) -> None:
        self._preamble = _preamble(threading.current_thread())
        self._fields = {**_preamble(threading.main_thread()).fields, **self._preamble.fields}
        self._preamble.trailing.clear()
        # A `client_fn` that records its client does so for every message, and needs the preamble each time.
        self._once = compat.handling() is None

    def fields(self) -> dict[str, Any]:
        self._preamble.over |= self._once
        return {**self._fields, **self._preamble.trailing}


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


_READERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "batch_size": ("batch_size", lambda value: whole(value, 1)),
    "epochs": ("epochs", lambda value: whole(value, 0)),
    "accumulation": ("accumulation", lambda value: whole(value, 1)),
    "volume": ("volume", lambda value: whole(value, 0)),
    "eval_volume": ("eval_volume", lambda value: whole(value, 0)),
    "labels": ("label_counts", count_labels),
    "eval_labels": ("eval_label_counts", count_labels),
    "label_counts": ("label_counts", named_counts),
    "eval_label_counts": ("eval_label_counts", named_counts),
    "optimizer": ("optimizer", _optimizer),
    "learning_rate": ("learning_rate", _rate),
    # As a custom value this would get past the privacy level.
    "distinct_labels": ("distinct_labels", _refused),
}


def read(values: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The profile fields that `declare`'s keywords give, and what was wrong with the others."""
    fields, problems = {}, []
    for keyword, value in values.items():
        if value is not None:
            name, reader = _READERS.get(keyword, (CUSTOM + keyword, _setting))
            try:
                fields[name] = reader(value)
            except (ValueError, TypeError, OverflowError) as error:
                problems.append(f"declare({keyword}=...) is left out: {error}.")
    for counts, volume in LABEL_FIELDS.items():
        if volume in fields and (total := sum(fields.get(counts, {}).values())) > fields[volume]:
            problems.append(
                f"declare({volume}=...) is left out: it is less than the number of labels declared with it."
            )
            fields[volume] = total
    return fields, problems
