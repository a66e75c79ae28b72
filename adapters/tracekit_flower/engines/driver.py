"""The process that holds Ray's driver and Flower's simulation runtime, and passes messages through them."""

import logging
import os
import socket
import sys
import threading
import time
import traceback
from collections import deque
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from tracekit_flower import compat
from tracekit_flower.engines import logs
from tracekit_flower.engines.briefing import Briefing
from tracekit_flower.engines.lines import Line
from tracekit_flower.engines.processes import NO_CALLS_HOME, ONE_THREAD
from tracekit_flower.engines.relay import RelayApp, RelayGrid

LOG = "ray.log"
_REACH_SECONDS = 5
_POLL_SECONDS = 0.02
# Clients ask Ray for no GPU, so that they can share one. Ray would otherwise hide it from them.
_CLIENT_VARIABLES = {**ONE_THREAD, **NO_CALLS_HOME, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


@dataclass(frozen=True)
class Orders:
    briefing: Briefing
    scratch: Path
    workers: int | None
    address: str | None
    packages: list[str]


def drive(orders: Orders, line: Line) -> None:
    """Send a refusal, or None when Ray is up and None again when the nodes are. Then relay until killed."""
    with (orders.scratch / LOG).open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    try:
        orders.briefing.settle()
        if orders.address is not None and (refusal := _refusal(orders.address)):
            line.send(refusal)
            return
        briefing = _start_ray(orders) if orders.address is None else _join_ray(orders)
        line.send(None)
        # Flower puts a client on every CPU of a cluster, so there the limit is kept by holding messages back.
        _simulate(briefing, None if orders.address is None else orders.workers, line)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)  # The runtime's threads would keep this process, and so the caller, waiting.


def _refusal(address: str) -> str | None:
    """Ray tries a dead address for many minutes, so look first."""
    if address == "auto":
        return None
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port and parts.scheme in ("", "ray")):
            raise ValueError(address)
    except ValueError:
        return f"--ray-address must be HOST:PORT, ray://HOST:PORT or auto, not {address!r}."
    try:
        socket.create_connection((parts.hostname, parts.port), _REACH_SECONDS).close()
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            with grpc.insecure_channel(parts.netloc, [("grpc.enable_http_proxy", 0)]) as channel:
                grpc.channel_ready_future(channel).result(_REACH_SECONDS)
    except (OSError, grpc.FutureTimeoutError) as error:
        why = error.strerror or error if isinstance(error, OSError) else "what listens there is not Ray"
        return f"No Ray cluster answers at {address} ({why}). Give the address that `ray start --head` printed."
    return None


def _start_ray(orders: Orders) -> Briefing:
    variables = {**_CLIENT_VARIABLES, "HOME": str(Path.home())}
    # Ray asks cloud metadata addresses where it is, even with usage statistics off, unless its home holds this file.
    (orders.scratch / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(HOME=str(orders.scratch), RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")  # The second means loopback.
    import ray

    ray.init(
        "local",
        num_cpus=orders.workers,
        include_dashboard=False,
        logging_level=logging.ERROR,
        runtime_env={"env_vars": variables},
    )
    return replace(orders.briefing, environment=None)


def _join_ray(orders: Orders) -> Briefing:
    os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
    import ray

    runtime = {"py_modules": orders.packages, "env_vars": _CLIENT_VARIABLES}
    ray.init(orders.address, logging_level=logging.ERROR, runtime_env=runtime)
    return replace(orders.briefing, environment=None, folder=None, path=None)


def _simulate(briefing: Briefing, at_once: int | None, line: Line) -> None:
    from flwr.simulation import run_simulation

    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        _relay(grid, briefing.nodes, at_once or sys.maxsize, line)

    resources: Any = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
    run_simulation(app, RelayApp(briefing), briefing.nodes, backend_config=resources)


def _relay(inner: Grid, nodes: int, at_once: int, line: Line) -> None:
    said: list[logs.Note] = []
    grid = RelayGrid(inner, nodes, _POLL_SECONDS, said.extend)
    waiting: deque[tuple[int, compat.Packed]] = deque()
    numbers: dict[str, int] = {}

    def listen() -> None:
        while True:
            waiting.extend(line.receive())

    threading.Thread(target=listen, daemon=True).start()
    line.send(None)
    while True:
        going = [waiting.popleft() for _ in range(min(len(waiting), at_once - len(numbers)))]
        keys = grid.push_messages([compat.unpack(packed) for _, packed in going])
        numbers.update(zip(keys, (number for number, _ in going), strict=True))
        time.sleep(_POLL_SECONDS)
        if replies := grid.pull_messages(list(numbers)):
            line.send(([(numbers.pop(r.metadata.reply_to_message_id), compat.pack(r)) for r in replies], said))
            said.clear()
