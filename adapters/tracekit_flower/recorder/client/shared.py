"""What all copies of this package in one process have in common.

An app may import `declare` from an installed tracekit while a copy in its bundle does the recording.
"""

import sys
import threading
from contextvars import ContextVar
from types import ModuleType
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

if TYPE_CHECKING:
    from tracekit_flower.recorder.client.calls import Call

_fresh = ModuleType("_tracekit_probe")
vars(_fresh).update(
    call=ContextVar("tracekit_call", default=None), preambles=WeakKeyDictionary(), by_owner={}, lock=threading.RLock()
)
_state = sys.modules.setdefault(_fresh.__name__, _fresh)

current_call: "ContextVar[Call | None]" = _state.call
preambles: WeakKeyDictionary[threading.Thread, Any] = _state.preambles
by_owner: dict[int, dict[str, Any]] = _state.by_owner
lock = _state.lock
