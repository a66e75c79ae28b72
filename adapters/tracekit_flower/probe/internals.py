"""All that the client half knows of Flower's insides: its modules, records and private attributes, and its stack."""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any

from flwr.app import Context, Message
from flwr.client import Client, NumPyClient
from flwr.clientapp import ClientApp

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
