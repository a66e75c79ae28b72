"""What a client keeps between messages. It lives in `Context.state`, as a SuperNode starts a process a message."""

import json
from dataclasses import dataclass, field
from typing import Any

from flwr.app import ConfigRecord, Context

_KEY = "tracekit.memory"


@dataclass
class Memory:
    declared: dict[str, Any] = field(default_factory=dict)
    noised: dict[str, dict[str, int]] = field(default_factory=dict)
    """The run's one noised release of each kind of label counts."""
    said: list[str] = field(default_factory=list)
    protection: str | None = None
    """The privacy mechanism that the app was seen to use."""
    loss: dict[str, Any] | None = None
    """Which part of a batch training's loss read, for an evaluation that computes none."""
    introduced: bool = False
    trained: bool = False


def take(context: Context) -> Memory:
    """Remove the memory from the state, so that the app finds there only what it put there itself."""
    record = context.state.pop(_KEY, None)
    return Memory() if record is None else Memory(**json.loads(str(record["json"])))


def put(context: Context, memory: Memory) -> None:
    context.state[_KEY] = ConfigRecord({"json": json.dumps(vars(memory))})
