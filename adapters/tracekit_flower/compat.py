"""Flower's private and deprecated names, for flwr 1.22 and later.

In order: what a recorded client needs, messages for a Grid of our own, and Flower's runtimes and command line. This
module is copied into bundles, so it needs only Python 3.10 and Flower, and touches no private name until it is used.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from itertools import count
from types import FrameType
from typing import Any, NamedTuple
from uuid import uuid4

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp

from tracekit.patches import patched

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
    """The privacy mechanism that a message is part of."""
    return _PROTECTIONS["secaggplus_mod"] if _SECAGG_RECORD in message.content else None


def category_of(message: Message) -> str:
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
    """This thread's stack, from the inside out."""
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


def serving() -> tuple[Any, Context] | None:
    """The Grid and the context of the ServerApp that is running on this thread. Flower shows a strategy no context."""
    from flwr.serverapp import ServerApp

    for frame in frames():
        if frame.f_code is ServerApp.__call__.__code__:
            return frame.f_locals["grid"], frame.f_locals["context"]
    return None


def client_on_stack() -> Any:
    """The client whose method, usually `__init__`, is running on this thread."""
    owners = (frame.f_locals.get("self") for frame in frames() if frame.f_code.co_varnames[:1] == ("self",))
    return next((owner for owner in owners if isinstance(owner, Client | NumPyClient)), None)


# Messages for a Grid of our own.

RUN_ID = 1
SERVER_NODE = 1
FIRST_NODE = 2

# Flower's ErrorCode, which older releases have only in part.
RAISED, EXPIRED, UNREACHABLE, CRASHED = 2, 3, 5, 8

_PREFIX, _NUMBERS = uuid4().hex, count()
_KINDS = (ArrayRecord, ConfigRecord, MetricRecord)

Records = list[tuple[str, int, dict[str, Any]]]
"""A RecordDict in plain values: each record's name, the position of its class in `_KINDS`, and its items."""


class Packed(NamedTuple):
    """A snapshot of a message in plain values. It pickles fast, and shares nothing that can change."""

    metadata: dict[str, Any]
    records: Records | None
    error: tuple[int, str | None] | None


def new_run() -> Any:
    """The Run of a Grid of our own. Its class has moved between releases, but Grid's module always names it."""
    from flwr.serverapp import Grid

    return sys.modules[Grid.__module__].Run.create_empty(RUN_ID)


@contextmanager
def server_identity() -> Iterator[None]:
    """Let this process make messages: newer releases refuse unless a runtime has said who is sending."""
    module = sys.modules.get("flwr.supercore.task_identity")
    with ExitStack() as stack:
        if module is not None:
            for name, value in {"_task_id": 1, "_run_id": RUN_ID, "_node_id": SERVER_NODE}.items():
                stack.enter_context(patched(module.TaskIdentity, name, value))
        yield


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
            elif isinstance(record, ConfigRecord):
                seen[id(record)] = 1, _copy(record)
            else:
                seen[id(record)] = 2, _copy(record)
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
    record = _build(kind, **_empty_fields(kind))
    vars(record)["_data"] = values
    return record


@cache
def _empty_fields(kind: Any) -> dict[str, Any]:
    return vars(kind())


def _build(kind: Any, /, **fields: Any) -> Any:
    """Skips the constructor: its checks passed when the original was made, and cost more than the delivery."""
    made = object.__new__(kind)
    vars(made).update(fields)
    return made


def check_private_names() -> None:
    """Raise an ImportError unless the functions above work on this Flower. Some would otherwise fail in silence."""
    try:
        new_run()
        contents_of(ClientApp())
        with server_identity():
            message = Message(RecordDict({"config": ConfigRecord({"key": 1})}), FIRST_NODE, "query")
            message_id = stamp(message)
            copy = unpack(pack(message))
        if copy.metadata.message_id != message_id or dict(copy.content["config"]) != {"key": 1}:
            raise AttributeError("the private fields of a Message")
    except Exception as error:
        raise ImportError(str(error), name="flwr") from error


# Flower's runtimes and command line.

PORT_VARIABLES = ("FLWR_LOCAL_SUPERLINK_HTTP_API_PORT", "FLWR_LOCAL_CONTROL_API_PORT")


def to_bytes(message: Message) -> bytes:
    from flwr.common.serde import message_to_proto

    return bytes(message_to_proto(message).SerializeToString())


def from_bytes(data: bytes) -> Message:
    from flwr.common.serde import message_from_proto
    from flwr.proto.message_pb2 import Message as ProtoMessage

    return message_from_proto(ProtoMessage.FromString(data))


def has_start_server_and_client() -> bool:
    try:
        from flwr.client import start_client  # noqa: F401
        from flwr.server import start_server  # noqa: F401
    except ImportError:
        return False
    return True


def start_server(address: str, server: Any) -> None:
    """Flower's, kept from taking over this process's signals for good and from reporting to Flower's makers."""
    from flwr.server import start_server as start

    module = sys.modules[start.__module__]
    with ExitStack() as stack:
        for name in ("register_signal_handlers", "event"):
            getattr(module, name)  # Under another name it would still run.
            stack.enter_context(patched(module, name, lambda *args, **kwargs: None))
        start(server_address=address, server=server)


def start_client_module() -> str:
    """The module that holds `start_client`. It is slow to import, so clients' processes should share it."""
    from flwr.client import start_client as start

    return start.__module__


def start_client(address: str, client: Client) -> None:
    from flwr.client import start_client as start

    start(server_address=address, client=client, insecure=True)


def reads_connections_from_app() -> bool:
    """Whether `flwr run` looks for its SuperLink in the app's pyproject.toml, as older releases do."""
    return find_spec("flwr.cli.flower_config") is None


def local_superlink_port() -> str | None:
    """Where `flwr run` looks for its local SuperLink. Releases before it had one name no port."""
    constants = vars(import_module("flwr.cli.constant"))
    return constants.get("LOCAL_SUPERLINK_HTTP_API_PORT", constants.get("LOCAL_CONTROL_API_PORT"))


def set_local_superlink_timeout(seconds: float) -> None:
    """Set how long `flwr run`, in this process, waits for its local SuperLink to start."""
    vars(import_module("flwr.cli.constant"))["LOCAL_SUPERLINK_STARTUP_TIMEOUT"] = seconds
