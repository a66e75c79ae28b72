"""What a replay needs from the thing that it trains: the built-in app, or the user's own."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.planning import Plan
from tracekit.planning.assignments import Assignment


class Workload(Protocol):
    """A Flower app, ready to be steered. It is picklable, because a deployment's server is a process of its own."""

    def describe(self) -> dict[str, Any]:
        """Fields of the trace's `Run`, such as `workload` and `dataset`."""

    def classes(self) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        """Samples by class name, in the order of the class numbers: for training, and for evaluation."""

    def label_names(self, plan: Plan) -> Mapping[str, str]:
        """The trace's label for each label that the clients will report."""

    def client(self, plan: Plan) -> Callable[[], ClientApp]:
        """A small, picklable maker of the ClientApp, which unseals each message, obeys it and reports what it did."""

    def serve(self, grid: Grid, plan: Plan) -> object:
        """Run the ServerApp for `plan.rounds` rounds."""

    def advice(self, factor: str) -> str:
        """How to wire up a factor that did not take effect, or "volume,labels" for both of those.

        Also for "evaluation" and "steps", if only that part of one did not, and for "steering": why the clients'
        samples cannot be chosen at all, which is empty if they can.
        """


KEY = "tracekit.assignment"


def seal(message: Message, assignment: Assignment) -> None:
    """Add `assignment` to `message`, leaving alone the content that it may share with other messages."""
    message.content = RecordDict({**message.content, KEY: ConfigRecord({"json": json.dumps(vars(assignment))})})


def unseal(message: Message) -> Assignment:
    """Take the assignment out of `message`."""
    assignment = peek(message)
    del message.content[KEY]
    return assignment


def peek(message: Message) -> Assignment:
    """The assignment in `message`, which keeps it."""
    fields = json.loads(str(message.content[KEY]["json"]))
    for split in ("train", "evaluate"):
        fields[split] = {name: tuple(run) for name, run in fields[split].items()}
    return Assignment(**fields)
