"""What a replay needs from a workload, the built-in app or the user's own, and how a client gets its assignment.

The assignment travels as one extra record, which the client removes before the app or its mods see the message. So
nodes hold no plan and share no disk with the server, and every engine runs a replay in the same way.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.planning.assignments import Assignment

if TYPE_CHECKING:
    from tracekit.planning import Plan

KEY = "tracekit.assignment"


class Workload(Protocol):
    """A Flower app, ready to be steered. It is picklable, because a deployment's server is a process of its own."""

    def describe(self) -> dict[str, Any]:
        """Fields of the trace's `Run`, such as `workload` and `dataset`."""

    def classes(self) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        """Samples by class name, in the order of the class numbers: for training, and for evaluation."""

    def label_names(self, plan: "Plan") -> Mapping[str, str]:
        """The trace's label for each label that the clients will report."""

    def client(self, plan: "Plan") -> Callable[[], ClientApp]:
        """A small, picklable maker of the ClientApp, which obeys each message's assignment and reports what it did."""

    def serve(self, grid: Grid, plan: "Plan") -> object:
        """Run the ServerApp for `plan.rounds` rounds."""

    def advice(self, factor: str) -> str:
        """What to change so that a factor takes effect.

        `factor` may also be "volume,labels" for both of those; "evaluation" or "steps" for that part of one; or
        "steering" for why the clients' samples cannot be chosen at all, which is empty if they can.
        """

    def weighs_by_batches(self) -> bool:
        """Whether its clients' `num-examples` is known to go by their batches, so that it need not be their volume."""

    def decides_epochs(self, *, fewer: bool) -> bool:
        """Whether it is the workload's own decision if a client trains for `fewer` epochs than planned, or for more."""


def add_assignment(message: Message, assignment: Assignment) -> None:
    """Add `assignment` to `message`, leaving alone the content that it may share with other messages."""
    message.content = RecordDict({**message.content, KEY: ConfigRecord({"json": json.dumps(vars(assignment))})})


def take_assignment(message: Message) -> Assignment:
    """Take the assignment out of `message`."""
    assignment = assignment_in(message)
    del message.content[KEY]
    return assignment


def assignment_in(message: Message) -> Assignment:
    """The assignment in `message`, which keeps it."""
    fields = json.loads(str(message.content[KEY]["json"]))
    for split in ("train", "evaluate"):
        fields[split] = {name: tuple(run) for name, run in fields[split].items()}
    return Assignment(**fields)


Result = Literal["follows", "does not follow", "cannot be observed", "left to the app", "off"]


@dataclass(frozen=True)
class Forecast:
    """Whether the app will follow a factor."""

    factor: str
    result: Result
    means: str | None = None
    """How the factor reaches an app that follows it, such as "run config key local-epochs"."""
    advice: str | None = None
    """What was seen instead, and what to change."""

    def __str__(self) -> str:
        means = f", by {self.means}" if self.means else ""
        return f"{self.factor}: {self.result}{means}. {self.advice or ''}".strip()
