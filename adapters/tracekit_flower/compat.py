"""Flower's private names, for flwr 1.22 and later: message ids, runs, and the insides of records."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from types import FrameType
from typing import Any, NamedTuple
from uuid import uuid4

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import serde
from flwr.proto.message_pb2 import Message as ProtoMessage
from flwr.serverapp import Grid

RUN_ID = 1
SERVER_NODE = 1
FIRST_NODE = 2

# Flower's ErrorCode, which older releases have only in part.
RAISED, EXPIRED, UNREACHABLE, CRASHED = 2, 3, 5, 8

_PREFIX, _NUMBERS = uuid4().hex, count()
_KINDS = (ArrayRecord, ConfigRecord, MetricRecord)
_BLANKS = {kind: vars(kind()) for kind in (*_KINDS, RecordDict)}

Records = list[tuple[str, int, dict[str, Any]]]


class Packed(NamedTuple):
    """A snapshot of a message in plain values. It pickles fast, and shares nothing that can change."""

    metadata: dict[str, Any]
    records: Records | None
    error: tuple[int, str | None] | None


def new_run() -> Any:
    """The Run of a Grid of our own. Its class has moved between releases, but Grid's module always names it."""
    return sys.modules[Grid.__module__].Run.create_empty(RUN_ID)


@contextmanager
def server_identity() -> Iterator[None]:
    """Let this process make messages: newer releases refuse unless a runtime has said who is sending."""
    module = sys.modules.get("flwr.supercore.task_identity")
    if module is None:
        yield
        return
    values = {"_task_id": 1, "_run_id": RUN_ID, "_node_id": SERVER_NODE}
    before = {name: getattr(module.TaskIdentity, name) for name in values}
    try:
        for name, value in values.items():
            setattr(module.TaskIdentity, name, value)
        yield
    finally:
        for name, value in before.items():
            setattr(module.TaskIdentity, name, value)


def stamp(message: Message) -> str:
    """Give `message` a new id, as pushing it does, and return the id."""
    message_id = vars(message.metadata)["_message_id"] = f"{_PREFIX}-{next(_NUMBERS)}"
    return message_id


def readdress(message: Message, **fields: Any) -> None:
    """Set fields of the metadata that Flower keeps to itself, such as `message_id` and `src_node_id`."""
    vars(message.metadata).update({f"_{name}": value for name, value in fields.items()})


def reply_like(reply: Message, message: Message) -> Message:
    """What `reply` says, as a reply to `message` that is made now."""
    made = Message(reply.error, reply_to=message) if reply.has_error() else Message(reply.content, reply_to=message)
    stamp(made)
    return made


def to_bytes(message: Message) -> bytes:
    return bytes(serde.message_to_proto(message).SerializeToString())


def from_bytes(data: bytes) -> Message:
    return serde.message_from_proto(ProtoMessage.FromString(data))


@contextmanager
def tame_start_server() -> Iterator[None]:
    """Keep `start_server` from taking over this process's signals for good, and from reporting to Flower's makers."""
    from flwr.server import start_server

    module = sys.modules[start_server.__module__]
    before = {name: getattr(module, name) for name in ("register_signal_handlers", "event")}
    vars(module).update(dict.fromkeys(before, lambda *args, **kwargs: None))
    try:
        yield
    finally:
        vars(module).update(before)


def error_reply(message: Message, code: int, reason: str) -> Message:
    """The reply of a node that failed. A message that was never pushed gets an id first, so that the two match."""
    if not message.metadata.message_id:
        stamp(message)
    reply = Message(Error(code, reason), reply_to=message)
    stamp(reply)
    return reply


def pack(message: Message, seen: dict[int, Any] | None = None) -> Packed:
    """Snapshot `message`. Messages packed with one `seen` share the records that they have in common."""
    metadata = vars(message.metadata).copy()
    if message.has_error():
        return Packed(metadata, None, (message.error.code, message.error.reason))
    return Packed(metadata, pack_records(message.content, seen), None)


def unpack(packed: Packed) -> Message:
    """A message of the receiver's own. Only the arrays' bytes, which cannot change, are shared."""
    return _build(
        Message,
        _metadata=_build(Metadata, **packed.metadata),
        _content=None if packed.records is None else unpack_records(packed.records),
        _error=None if packed.error is None else Error(*packed.error),
    )


def pack_records(content: RecordDict, seen: dict[int, Any] | None = None) -> Records:
    seen = {} if seen is None else seen
    records: Records = []
    for name, record in content.items():
        if id(record) not in seen:
            if isinstance(record, ArrayRecord):
                seen[id(record)] = 0, {key: (a.dtype, a.shape, a.stype, a.data) for key, a in record.items()}
            else:
                seen[id(record)] = 1 if isinstance(record, ConfigRecord) else 2, _copy(record)
        kind, values = seen[id(record)]
        records.append((name, kind, values))
    return records


def unpack_records(records: Records) -> RecordDict:
    return _record(
        RecordDict,
        {name: _record(_KINDS[kind], _copy(values) if kind else _arrays(values)) for name, kind, values in records},
    )


def _arrays(values: dict[str, Any]) -> dict[str, Array]:
    return {key: _build(Array, dtype=a[0], shape=a[1], stype=a[2], data=a[3]) for key, a in values.items()}


def _copy(values: Any) -> dict[str, Any]:
    return {key: value.copy() if isinstance(value, list) else value for key, value in values.items()}


def _record(kind: Any, values: dict[str, Any]) -> Any:
    record = _build(kind, **_BLANKS[kind])
    vars(record)["_data"] = values
    return record


def _build(kind: Any, /, **fields: Any) -> Any:
    """Skips the constructor: its checks passed when the original was made, and cost more than the delivery."""
    made = object.__new__(kind)
    vars(made).update(fields)
    return made


WEIGHT_KEYS = ("num-examples", "num_examples")
_SECAGG_RECORD = "secaggplus_configs"
_PROTECTIONS = {
    "secagg_mod": "secure aggregation",
    "secaggplus_mod": "secure aggregation",
    "centraldp_mods": "differential privacy",
    "localdp_mod": "differential privacy",
    "dpfedavg_numpy_client": "differential privacy",
}


def protection_of(module: str) -> str | None:
    """The privacy mechanism that one of Flower's modules implements."""
    return _PROTECTIONS.get(module.rpartition(".")[2]) if module.startswith("flwr.") else None


def protection_in(message: Message) -> str | None:
    return _PROTECTIONS["secaggplus_mod"] if _SECAGG_RECORD in message.content else None


def phase_of(message: Message) -> str:
    """The message's category, but "keys" for the three train messages of a SecAgg+ round that train nothing."""
    configs = message.content.get(_SECAGG_RECORD)
    if configs is not None and configs.get("stage") != "collect_masked_vectors":
        return "keys"
    return message.metadata.message_type.partition(".")[0]


def weight_of(reply: Message) -> Any:
    """The number of examples that a reply names, in the Message API's spelling or the legacy one."""
    records = reply.content.metric_records.values()
    return next((record[key] for record in records for key in WEIGHT_KEYS if key in record), None)


def contents_of(app: Any) -> list[Any] | None:
    """A ClientApp's mods and functions."""
    return [*app._mods, app._call, *app._registered_funcs.values()] if isinstance(app, ClientApp) else None


def unwrapped(client: Any) -> Any:
    """The NumPyClient behind what `to_client` returned, else the client itself."""
    return getattr(client, "__dict__", {}).get("numpy_client", client)


def frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def handling() -> tuple[ClientApp, Context] | None:
    """The ClientApp that is running on this thread, and its context. Flower shows neither to a `Client`."""
    for frame in frames():
        if frame.f_code is ClientApp.__call__.__code__:
            return frame.f_locals["self"], frame.f_locals["context"]
    return None


def client_on_stack() -> Any:
    """The client whose method, usually `__init__`, is running on this thread."""
    owners = (frame.f_locals.get("self") for frame in frames() if frame.f_code.co_varnames[:1] == ("self",))
    return next((owner for owner in owners if isinstance(owner, Client | NumPyClient)), None)
