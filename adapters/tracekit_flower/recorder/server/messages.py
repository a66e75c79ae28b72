"""Reading requests, answers and the client half's reports, in the layouts of the Message API and of the legacy layer.

Nothing in a report is trusted: a value that makes no sense is unknown.
"""

import json
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode

from tracekit_flower.recorder.server import values
from tracekit_flower.recorder.updates import Model
from tracekit_flower.recorder.wire import REPORT_KEY, id_in_error, split_status

Node = Hashable
Phase = Literal["train", "evaluate"]
Status = Literal["ok", "error", "timeout", "lost"]

_MAX_REPORT_CHARACTERS = 2**20
_ROUND_KEYS = ("server-round", "server_round")
_LEGACY_METRICS = ("fitres.metrics", "evaluateres.metrics")
_LEGACY_STATUS = ("fitres.status", "evaluateres.status")
_ID_TAG = re.compile(r" \[tracekit-id=[^] ]*]")
_PHASES: dict[str, Phase] = {"train": "train", "evaluate": "evaluate"}
_STATUSES: dict[int, Status] = {
    ErrorCode.MESSAGE_UNAVAILABLE: "timeout",
    ErrorCode.REPLY_MESSAGE_UNAVAILABLE: "timeout",
    ErrorCode.NODE_UNAVAILABLE: "lost",
    getattr(ErrorCode, "CLIENT_APP_CRASHED", ErrorCode.NODE_UNAVAILABLE): "lost",
}


@dataclass(frozen=True)
class Report:
    """What a client said about itself and about one message."""

    id: str | None
    seconds: float | None = None
    steps: int | None = None
    update_norm: float | None = None
    measured: bool = False
    """Whether the client compared the models itself. Without an `update_norm`, what it returned is then no model."""
    failed: bool = False
    profile: Mapping[str, Any] = field(default_factory=dict)
    """As it was sent. `recorder.profiles` checks it against the schema."""
    protected: bool = False
    """Whether the client knows of the app's privacy mechanism, so that what it still sends was asked for."""


@dataclass(slots=True)
class Request:
    """What the server asks of one node, through a Grid or a legacy proxy."""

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
    metrics: values.Metrics = field(default_factory=dict)
    model: Model = field(default_factory=dict)


def phase_of(message: Message) -> Phase | None:
    """Whether `message` asks for training or for evaluation. Queries are neither."""
    return _PHASES.get(message.metadata.message_type.partition(".")[0])


def round_of(message: Message) -> int | None:
    """The round that an outgoing message names: in its configuration, or else as its group."""
    for record in message.content.values():
        if isinstance(record, ConfigRecord):
            for key in _ROUND_KEYS:
                number = values.count(record.get(key))
                if number is not None:
                    return number
    group = message.metadata.group_id
    return int(group) if group.isdecimal() and len(group) < 10 else None


def requests_in(messages: list[Message]) -> list[tuple[Message, Request]]:
    """The messages that ask for training or evaluation. Strategies share one content, which is read only once."""
    requests, seen = [], {}
    for message in messages:
        phase = phase_of(message)
        if phase and message.has_content():
            content, metadata = message.content, message.metadata
            key = (id(content), metadata.group_id)
            if key not in seen:
                seen[key] = (round_of(message), *_measure(content))
            requests.append((message, Request(metadata.dst_node_id, phase, *seen[key])))
    return requests


def read_report(reply: Message) -> Report | None:
    """What the client half added to `reply`, which is left as it is. For an error, that is at most an id."""
    if reply.has_error():
        return report_in_error(reply.error.reason)
    return parse_report(_report_text(reply, remove=False))


def take_report(reply: Message) -> Report | None:
    """What the client half added to `reply`, which is left as it would have been without it."""
    if reply.has_content():
        return parse_report(_report_text(reply, remove=True))
    if report := read_report(reply):
        reply.error = Error(reply.error.code, _ID_TAG.sub("", reply.error.reason or ""))
    return report


def _report_text(reply: Message, *, remove: bool) -> object:
    content = reply.content
    found: object = None
    for key in _LEGACY_STATUS:
        if key in content and isinstance(content[key], ConfigRecord):
            record = content[key]
            own, found = split_status(record.get("message"))
            if remove and found is not None:
                record["message"] = own
    if REPORT_KEY in content and isinstance(content[REPORT_KEY], ConfigRecord):
        found = content[REPORT_KEY].get("report")
        if remove:
            del content[REPORT_KEY]
    return found


def parse_report(sent: object) -> Report | None:
    """The report in the JSON text `sent`, or None if there is none or it is too long."""
    if not isinstance(sent, str) or len(sent) > _MAX_REPORT_CHARACTERS:
        return None
    try:
        fields = json.loads(sent)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict):
        return None
    seconds, norm = values.amount(fields.get("seconds")), values.number(fields.get("update_norm"))
    return Report(
        id=values.name(fields.get("id")),
        seconds=seconds if seconds is not None and seconds <= values.MAX_COUNT else None,
        steps=values.count(fields.get("steps")),
        update_norm=None if norm is None or norm < 0 else norm,
        measured="update_norm" in fields,
        failed=fields.get("failed") is True,
        profile=fields["profile"] if isinstance(fields.get("profile"), dict) else {},
        protected=fields.get("protected") is True,
    )


def report_in_error(reason: str | None) -> Report | None:
    """All that is known of a client that raised: its id, if the error's text has one."""
    name = id_in_error(reason)
    return None if name is None else Report(values.name(name), failed=True)


def answer_in(reply: Message, report: Report | None, weight_keys: tuple[str, ...]) -> Answer:
    """What a reply says, once its report has been taken out."""
    if reply.has_error():
        return Answer(_STATUSES.get(reply.error.code, "error"), report)
    failed = report is not None and report.failed
    metrics: dict[str, Any] = {}
    for key, record in reply.content.items():
        if isinstance(record, MetricRecord) or key in _LEGACY_METRICS:
            for name, value in record.items():
                metrics[f"{key}.{name}" if name in metrics else name] = value
        elif key in _LEGACY_STATUS:
            failed = failed or record.get("code") != 0
    # The legacy layer's own count wins over a metric of the same name.
    keys = [key for key in ("fitres.num_examples.num_examples", *weight_keys) if key in metrics]
    weight = values.amount(metrics.pop(keys[0])) if keys else None
    size, model = _measure(reply.content)
    return Answer("error" if failed else "ok", report, size, weight, values.metrics(metrics), model)


def _measure(content: RecordDict) -> tuple[int, Model]:
    """The bytes in `content`, and its model: the record called "arrays", or else the first record of arrays."""
    size, model = 0, None
    for key, record in content.items():
        if isinstance(record, ArrayRecord):
            arrays = {name: array.data for name, array in record.items()}
            size += sum(map(len, arrays.values()))
            model = arrays if model is None or key == "arrays" else model
        else:
            size += size_of(record)
    return size, model or {}


def size_of(record: Mapping[str, Any]) -> int:
    """The bytes in a record of settings or metrics. Flower's own `count_bytes` raises on empty lists and strings."""
    size = 0
    for name, value in record.items():
        size += len(name)
        for item in value if isinstance(value, list) else (value,):
            size += len(item) if isinstance(item, str | bytes) else 8
    return size
