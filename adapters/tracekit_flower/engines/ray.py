"""The flower engine: Flower's own simulation runtime, on a Ray of our own or on a running cluster.

Ray and the runtime live in a worker, the driver, because they take over signals, read their settings once at import,
and can hang beyond the reach of Ctrl-C. The server stays here, and its messages are passed across.
"""

import logging
import os
import socket
import sys
import tempfile
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import grpc
from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from tracekit.errors import TracekitError
from tracekit_flower import compat
from tracekit_flower.engines.grid import JobGrid, MessageJob, on_interrupt
from tracekit_flower.engines.processes import NO_CALLS_HOME, ONE_THREAD, failure, usable_cores
from tracekit_flower.engines.relay import RelayApp, RelayGrid
from tracekit_flower.engines.workers import PortableFunction, Worker, WorkerError, portable
from tracekit_flower.project import stage

T = TypeVar("T")
Numbered = list[tuple[int, compat.Packed]]
Exchange = Callable[[Numbered], Numbered]
_JOIN_SECONDS = 180
_REACH_SECONDS = 5
_POLL_SECONDS = 0.02
# Clients ask Ray for no GPU, so that they can share one. Ray would otherwise hide it from them.
_CLIENT_VARIABLES = {**ONE_THREAD, **NO_CALLS_HOME, "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}


def run(
    server: Callable[[Grid], T],
    client: Callable[[], ClientApp],
    nodes: int,
    workers: int | None,
    address: str | None,
    ship: Sequence[Path],
) -> T:
    if find_spec("ray") is None:
        raise TracekitError("--engine flower needs Ray. Install it with: pip install 'flwr[simulation]'")
    if address is None:
        workers = min(workers or usable_cores(), nodes)
    with tempfile.TemporaryDirectory(prefix="tracekit-", ignore_cleanup_errors=True) as name, compat.server_identity():
        scratch = Path(name)
        packages = [] if address is None else stage(ship, scratch)
        driver = _Driver(portable(client), nodes, workers, address, packages, scratch / "ray.log")
        driver.log.touch()
        grid = _RayGrid(driver)
        worker = Worker([], scratch)
        try:
            grid.open(worker)
            with on_interrupt(grid.stop):
                return server(grid)
        finally:
            grid.stop()
            worker.kill(patience=2)


class _RayGrid(JobGrid):
    """Keeps the jobs until the driver, which calls back many times a second, comes for them."""

    def __init__(self, driver: "_Driver") -> None:
        super().__init__(driver.nodes)
        self._driver = driver
        self._where = "Ray" if driver.address is None else f"the Ray cluster at {driver.address}"
        self._has_ray = self._is_online = False
        self._numbers = count()
        self._posted: dict[int, MessageJob] = {}
        self._sent: dict[int, MessageJob] = {}

    def open(self, worker: Worker) -> None:
        """Run the driver in `worker`, and wait until the nodes are online."""
        worker.submit(self._driver.run, self._on_ray, self._exchange).add_done_callback(self._on_end)
        with self.changed:
            if not self.changed.wait_for(lambda: self._has_ray or self._stopped, _JOIN_SECONDS):
                raise failure(f"There was no answer from {self._where} in {_JOIN_SECONDS} s.", self._driver.log)
            # Registering a large fleet takes Flower as long as it takes.
            self.changed.wait_for(lambda: self._is_online or self._stopped)
        if self._stopped:
            raise self._stopped

    def post(self, jobs: Sequence[MessageJob], deadline: float) -> None:
        with self.lock:
            self._posted.update((next(self._numbers), job) for job in jobs)

    def _on_ray(self) -> None:
        with self.changed:
            self._has_ray = True
            self.changed.notify_all()

    def _exchange(self, replies: Numbered) -> Numbered:
        """Take the replies that have come, and return the messages that were posted since the last time."""
        while replies:
            number, packed = replies.pop()
            self.receive(self._sent.pop(number), compat.unpack(packed))
        with self.changed:
            self._is_online = True
            self.changed.notify_all()
            messages = [(number, job.message) for number, job in self._posted.items()]
            self._sent.update(self._posted)
            self._posted.clear()
        return messages

    def _on_end(self, call: Future[None]) -> None:
        error = call.exception()
        if isinstance(error, WorkerError):
            what = "stopped" if self._is_online else f"could not start on {self._where}"
            error = failure(f"Flower's simulation runtime {what}.", self._driver.log)
        self.stop(error)


@dataclass(frozen=True)
class _Driver:
    """What runs in the worker: it holds Ray's driver and Flower's runtime, and passes messages through them."""

    client: PortableFunction
    nodes: int
    workers: int | None
    address: str | None
    packages: list[str]
    log: Path

    def run(self, on_ray: Callable[[], None], exchange: Exchange) -> None:
        """Call `on_ray` when Ray is up, and from when the nodes are, call `exchange` until killed."""
        with self.log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        self.client.apply_surroundings()
        if self.address is not None and self.address != "auto":
            _check_address(self.address)
        try:
            client = self._start_ray() if self.address is None else self._join_ray()
            on_ray()
            self._simulate(client, exchange)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)  # The runtime's threads would keep this process, and so the caller, waiting.

    def _start_ray(self) -> PortableFunction:
        variables = {**_CLIENT_VARIABLES, "HOME": str(Path.home())}
        # Ray asks cloud metadata addresses where it is, even with usage statistics off, unless its home has this file.
        self.log.with_name("ray_bootstrap_config.yaml").write_text("{}")
        os.environ["HOME"] = str(self.log.parent)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # That means loopback.
        import ray

        ray.init(
            "local",
            num_cpus=self.workers,
            include_dashboard=False,
            logging_level=logging.ERROR,
            runtime_env={"env_vars": variables},
        )
        return replace(self.client, environment=None)

    def _join_ray(self) -> PortableFunction:
        os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
        import ray

        runtime = {"py_modules": self.packages, "env_vars": _CLIENT_VARIABLES}
        ray.init(self.address, logging_level=logging.ERROR, runtime_env=runtime)
        return replace(self.client, environment=None, folder=None, path=None)

    def _simulate(self, client: PortableFunction, exchange: Exchange) -> None:
        from flwr.simulation import run_simulation

        app = ServerApp()

        @app.main()
        def main(grid: Grid, context: Context) -> None:
            self._relay(RelayGrid(grid, self.nodes, _POLL_SECONDS), exchange)

        resources: Any = {"client_resources": {"num_cpus": 1, "num_gpus": 0.0}}
        run_simulation(app, RelayApp(client, self.nodes), self.nodes, backend_config=resources)

    def _relay(self, grid: Grid, exchange: Exchange) -> None:
        # Flower puts a client on every CPU of a cluster, so there the limit is kept by holding messages back.
        at_once = self.workers if self.address and self.workers else sys.maxsize
        waiting = deque(exchange([]))
        numbers: dict[str, int] = {}
        while True:
            going = [waiting.popleft() for _ in range(min(len(waiting), at_once - len(numbers)))]
            keys = grid.push_messages([compat.unpack(packed) for _, packed in going])
            numbers.update(zip(keys, (number for number, _ in going), strict=True))
            time.sleep(_POLL_SECONDS)
            replies = grid.pull_messages(list(numbers))
            waiting += exchange([(numbers.pop(r.metadata.reply_to_message_id), compat.pack(r)) for r in replies])


def _check_address(address: str) -> None:
    """Refuse an address where no Ray answers. Ray itself would try it for many minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not (parts.hostname and parts.port and parts.scheme in ("", "ray")):
            raise ValueError(address)
    except ValueError:
        raise TracekitError(f"--ray-address must be HOST:PORT, ray://HOST:PORT or auto, not {address!r}.") from None
    try:
        socket.create_connection((parts.hostname, parts.port), _REACH_SECONDS).close()
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true"):
            with grpc.insecure_channel(parts.netloc, [("grpc.enable_http_proxy", 0)]) as channel:
                grpc.channel_ready_future(channel).result(_REACH_SECONDS)
        return
    except OSError as error:
        why = error.strerror or error
    except grpc.FutureTimeoutError:
        why = "what listens there is not Ray"
    raise TracekitError(
        f"No Ray cluster answers at {address} ({why}). Give the address that `ray start --head` printed."
    )
