"""A request to a client and its answer, in the same terms whether they crossed a Grid or a legacy proxy."""

from dataclasses import dataclass, field
from typing import Any

from tracekit.schema import Metric, Phase, Status
from tracekit_flower.recorder.server.reports import Report
from tracekit_flower.recorder.server.roster import Member, Node
from tracekit_flower.recorder.updates import Model


@dataclass(slots=True)
class Request:
    """What the server asks of one node."""

    node: Node
    phase: Phase
    number: int | None
    """The round, if the message names one."""
    size: int
    model: Model


@dataclass(slots=True)
class Answer:
    """How a request ended."""

    status: Status
    report: Report | None = None
    size: int | None = None
    weight: float | None = None
    metrics: dict[str, Metric] = field(default_factory=dict)
    model: Model = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Exchange:
    """A request on its way, and the entry of the trace that its answer goes into."""

    member: Member
    round: int
    sent: float
    entry: dict[str, Any]
    model: Model
