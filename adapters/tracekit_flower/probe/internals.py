"""All that the client half knows of Flower's insides: which mods an app has, and what is on the call stack."""

import functools
import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

_PROTECTIONS = {
    "secagg_mod": "secure aggregation",
    "secaggplus_mod": "secure aggregation",
    "centraldp_mods": "differential privacy",
    "localdp_mod": "differential privacy",
    "dpfedavg_numpy_client": "differential privacy",
}


def _protection_of(module: Any) -> str | None:
    package, _, rest = str(module).partition(".")
    if package == "opacus":
        return "Opacus"
    return _PROTECTIONS.get(rest.rpartition(".")[2]) if package == "flwr" else None


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def protection_on_stack() -> str | None:
    """Finds a mod that is running now, however the app has wrapped it."""
    return next(filter(None, (_protection_of(frame.f_globals.get("__name__")) for frame in _frames())), None)


def protection_in_message(message: Message) -> str | None:
    return "secure aggregation" if "secaggplus_configs" in message.content else None


def protection_in_app(app: Any) -> str | None:
    """Finds the mods of all of a ClientApp's functions. Flower keeps a function's own mods only in closures."""
    pending, seen = [app], set()
    while pending:
        item = pending.pop()
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, ClientApp):
            pending += [*item._mods, item._call, *item._registered_funcs.values()]
        elif isinstance(item, functools.partial):
            pending.append(item.func)
        elif inspect.ismethod(item):
            pending.append(item.__self__)
        elif inspect.isfunction(item):
            if found := _protection_of(item.__module__):
                return found
            pending += _callables_used_by(item)
        else:
            for base in inspect.getmro(item if inspect.isclass(item) else type(item)):
                if found := _protection_of(base.__module__):
                    return found
    return None


def _callables_used_by(function: Any) -> Iterator[Any]:
    flowers = str(function.__module__).startswith("flwr.")
    values = [] if flowers else [function.__globals__.get(name) for name in function.__code__.co_names]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            values.append(cell.cell_contents)
    # An app's own mod may call one of Flower's. One step is enough to see that, and keeps out of libraries.
    return (
        value
        for value in filter(callable, values)
        if flowers or _protection_of(getattr(value, "__module__", None)) not in (None, "Opacus")
    )


def handling() -> tuple[Any, Context] | None:
    """The ClientApp that is running on this thread, and its context. Flower shows neither to a `Client`."""
    for frame in _frames():
        if frame.f_code is ClientApp.__call__.__code__:
            return frame.f_locals["self"], frame.f_locals["context"]
    return None


def client_on_stack(kinds: tuple[type, ...]) -> Any:
    """The client whose method, usually `__init__`, is running on this thread."""
    owners = (frame.f_locals.get("self") for frame in _frames() if frame.f_code.co_varnames[:1] == ("self",))
    return next((owner for owner in owners if isinstance(owner, kinds)), None)


def unwrapped(client: Any) -> Any:
    """The NumPyClient behind what `to_client` returned, else the client itself."""
    return vars(client).get("numpy_client", client)


def only_exchanges_keys(message: Message) -> bool:
    """Whether this is one of the three train messages of a SecAgg+ round in which nothing is trained."""
    configs = message.content.config_records.get("secaggplus_configs")
    return configs is not None and configs.get("stage") != "collect_masked_vectors"


def weight_of(reply: Message) -> Any:
    """The number of examples that a reply names, in the Message API's spelling or the legacy one."""
    records = reply.content.metric_records.values()
    return next((record[key] for record in records for key in ("num-examples", "num_examples") if key in record), None)
