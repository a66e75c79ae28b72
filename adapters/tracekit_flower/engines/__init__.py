"""Engines: the ways of delivering a server's messages to clients. They know nothing of traces or plans.

`local`, `ray`, `superlink` and `grpc` are an engine each. The other modules hold what they share: the server's end
(`grid`, `relay`), the client's end (`host`), and child processes (`workers`, `forkserver`, `launcher`, `processes`).
Every such process imports this module, so it imports nothing slow.
"""

from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from tracekit.errors import TracekitError
from tracekit.lazy import exports
from tracekit_flower.engines.logs import flower_log_level, quiet_flower
from tracekit_flower.engines.processes import usable_cores as usable_cores
from tracekit_flower.support import missing_names_explained

if TYPE_CHECKING:
    from flwr.clientapp import ClientApp
    from flwr.serverapp import Grid

    from tracekit_flower.engines.workers import warm_up as warm_up

__getattr__ = exports(__name__)[1]

T = TypeVar("T")
_MODULES = {"local": "local", "flower": "ray", "superlink": "superlink", "grpc": "grpc"}


def run(
    name: str,
    server: Callable[["Grid"], T],
    client: Callable[[], "ClientApp"],
    nodes: int,
    *,
    workers: int | None = None,
    ray_address: str | None = None,
    ship: Sequence[Path] = (),
) -> T:
    """Call `server` with a Grid of `nodes` nodes, and return its result or raise its exception.

    Parameters
    ----------
    name
        "local", "flower", "superlink" or "grpc".
    server
        Called once, when every node is online. Replies reach it in the order of its messages.
    client
        Makes the ClientApp, once a worker process. The local engine also reads these optional attributes of it:
        `isolated` (always use new processes), `cost(message)` (start the dearest messages first) and `batched`
        (give each worker its whole share in one call of the app's `handle_all(messages, contexts)`).
    workers
        How many clients run at once in a simulation. The default is one a core. A deployment has a process a node.
    ray_address, ship
        For "flower": a running Ray cluster, and the folders that its machines need.
    """
    if name not in _MODULES:
        raise TracekitError(f"There is no engine called {name!r}. Choose from {', '.join(_MODULES)}.")
    if nodes < 1:
        raise TracekitError("A run needs at least one client, and this one has none.")
    if workers is not None and workers < 1:
        raise TracekitError(f"--workers must be at least 1, not {workers}.")
    most = max(256, usable_cores())
    if workers is not None and ray_address is None and min(workers, nodes) > most:
        raise TracekitError(f"--workers can be at most {most} here, not {workers:,}: each one is a process.")
    if ray_address is not None and name != "flower":
        raise TracekitError(f"The {name} engine does not use Ray. Add --engine flower, or leave out --ray-address.")
    options = {"local": (workers,), "flower": (workers, ray_address, ship)}.get(name, ())
    with missing_names_explained():
        engine = import_module(f"{__name__}.{_MODULES[name]}")
    with quiet_flower(flower_log_level()):
        return engine.run(server, client, nodes, *options)
