"""How an assignment travels: as one extra record, which the client removes before the app or its mods see it.

So nodes hold no plan and share no disk with the server, and every engine runs a replay in the same way.
"""

import json

from flwr.app import ConfigRecord, Message, RecordDict

from tracekit.planning.assignments import Assignment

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
