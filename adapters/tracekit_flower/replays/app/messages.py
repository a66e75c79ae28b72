"""What a replay needs to read in an app's messages, in the Message API and in the legacy one alike."""

from collections.abc import Mapping

from flwr.app import Message

from tracekit.schema import Phase
from tracekit_flower.replays.app.keys import WEIGHT

_PHASES: dict[str, Phase] = {"train": "train", "evaluate": "evaluate"}


def work_of(message: Message) -> Phase | None:
    """None for a query, or a request for parameters."""
    return _PHASES.get(message.metadata.message_type.partition(".")[0])


def has_model(message: Message) -> bool:
    return message.has_content() and any(len(record) for record in message.content.array_records.values())


def correct_weight(reply: Message, resized: Mapping[int, int]) -> None:
    """An app that counted its samples before its loader was steered would weigh every client alike."""
    for record in reply.content.metric_records.values() if reply.has_content() else ():
        for key in WEIGHT.among(record):
            if isinstance(weight := record[key], int) and weight not in resized.values():
                record[key] = resized.get(weight, weight)
