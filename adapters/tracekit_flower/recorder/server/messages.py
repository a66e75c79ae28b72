"""Reading Flower's messages, in the layouts of the Message API and of the legacy layer."""

import re
from collections.abc import Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common.constant import ErrorCode

from tracekit.schema import Phase, Status
from tracekit_flower.recorder.client import REPORT_KEY, id_in_error
from tracekit_flower.recorder.server import reports, values
from tracekit_flower.recorder.server.exchanges import Answer, Request
from tracekit_flower.recorder.server.reports import Report
from tracekit_flower.recorder.updates import Model
from tracekit_flower.recorder.wire import split_status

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


def phase_of(message: Message) -> Phase | None:
    """Whether `message` asks for training or for evaluation. Queries are neither."""
    return _PHASES.get(message.metadata.message_type.partition(".")[0])


def round_of(message: Message) -> int | None:
    """The round that an outgoing message names: in its configuration, or else as its group."""
    for record in message.content.values():
        if isinstance(record, ConfigRecord):
            for key in _ROUND_KEYS:
                if key in record and (number := values.count(record[key])) is not None:
                    return number
    group = message.metadata.group_id
    return int(group) if group.isdecimal() and len(group) < 10 else None


def requests_in(messages: list[Message]) -> list[tuple[Message, Request]]:
    """The messages that ask for training or evaluation. Strategies share one content, which is read only once."""
    requests, seen = [], {}
    for message in messages:
        if (phase := phase_of(message)) and message.has_content():
            content, metadata = message.content, message.metadata
            if (key := (id(content), metadata.group_id)) not in seen:
                seen[key] = (round_of(message), *_measure(content))
            requests.append((message, Request(metadata.dst_node_id, phase, *seen[key])))
    return requests


def read_report(reply: Message) -> Report | None:
    """What the client half added to `reply`, which is left as it is. For an error, that is at most an id."""
    if reply.has_error():
        name = id_in_error(reply.error.reason)
        return None if name is None else reports.of_failure(name)
    return reports.parse(_report_text(reply, remove=False))


def take_report(reply: Message) -> Report | None:
    """What the client half added to `reply`, which is left as it would have been without it."""
    if reply.has_content():
        return reports.parse(_report_text(reply, remove=True))
    if report := read_report(reply):
        reply.error = Error(reply.error.code, _ID_TAG.sub("", reply.error.reason or ""))
    return report


def _report_text(reply: Message, *, remove: bool) -> object:
    content = reply.content
    found: object = None
    for key in _LEGACY_STATUS:
        if key in content and isinstance(record := content[key], ConfigRecord):
            own, found = split_status(record.get("message"))
            if remove and found is not None:
                record["message"] = own
    if REPORT_KEY in content and isinstance(record := content[REPORT_KEY], ConfigRecord):
        found = record.get("report")
        if remove:
            del content[REPORT_KEY]
    return found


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
