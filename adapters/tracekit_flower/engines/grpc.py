"""The grpc engine: `start_server` and `start_client`, with one lasting process a client.

That API knows only parameters and configs, so each Message travels whole, as the one tensor of a `fit` call.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar

from flwr.app import Context, RecordDict
from flwr.client import Client
from flwr.clientapp import ClientApp
from flwr.common import Code, FitIns, FitRes, GetPropertiesIns, GetPropertiesRes, Parameters, Status
from flwr.server import History, Server, SimpleClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.serverapp import Grid
from grpc import RpcError

from tracekit.errors import ReplayError, TracekitError
from tracekit_flower import compat
from tracekit_flower.engines import forkserver, logs, relay
from tracekit_flower.engines.grid import JobGrid, MessageJob, on_interrupt
from tracekit_flower.engines.processes import free_address
from tracekit_flower.engines.workers import Worker, portable
from tracekit_flower.support import missing_names_explained

T = TypeVar("T")
MOST_NODES = 200  # Each takes a process, three descriptors here, and a few threads.
_OK = Status(Code.OK, "")
_DIED = "A client's process died while it was starting. If memory ran out, deploy fewer clients."


def run(server: Callable[[Grid], T], client: Callable[[], ClientApp], nodes: int) -> T:
    if nodes > MOST_NODES:
        raise TracekitError(
            f"A gRPC deployment starts a process for each client, at most {MOST_NODES}, and this fleet has {nodes:,}. "
            "Use fewer clients, or `tracekit replay`."
        )
    if not compat.has_start_server_and_client():
        raise TracekitError(
            "This Flower lacks start_server and start_client, which --runtime grpc needs. Leave that option out, "
            "or install an earlier Flower."
        )
    with free_address() as address, compat.server_identity(), missing_names_explained():
        shim = _ServerShim(server, portable(client), nodes, address)
        compat.start_server(address, shim)
    return shim.outcome.result()


class _ServerShim(Server):
    """Where Flower's server would run its rounds, this starts the clients and runs ours."""

    def __init__(
        self, server: Callable[[Grid], Any], client: Callable[[], ClientApp], nodes: int, address: str
    ) -> None:
        super().__init__(client_manager=SimpleClientManager())
        self._server, self._nodes = server, nodes
        self._connect = partial(_connect, client, nodes, address)
        self.outcome: Future[Any] = Future()

    def fit(self, num_rounds: int, timeout: float | None) -> tuple[History, float]:
        try:
            with ExitStack() as stack:
                notes = logs.ClientNotes()
                grid = _GrpcGrid(self._start_clients(stack, notes), notes)
                stack.callback(grid.close)
                with on_interrupt(grid.stop):
                    result = self._server(grid)
            self.outcome.set_result(result)
        except BaseException as error:  # `start_server` closes its port only if this returns.
            self.outcome.set_exception(error)
        return History(), 0.0

    def disconnect_all_clients(self, timeout: float | None) -> None:
        """Their processes have ended already."""

    def _start_clients(self, stack: ExitStack, notes: logs.ClientNotes) -> dict[int, ClientProxy]:
        """Start a worker for each node, to end with `stack`. Returns their proxies by node once all are online."""
        modules = [__name__, compat.start_client_module(), *forkserver.slow_imports()]
        calls = []
        try:
            for node in range(compat.FIRST_NODE, compat.FIRST_NODE + self._nodes):
                worker = Worker(modules)
                stack.callback(worker.kill)
                calls.append(worker.submit(partial(self._connect, node), on_record=notes.add_record))
        except OSError as error:
            raise ReplayError(f"The clients' processes could not be started: {error}") from error
        while self.client_manager().num_available() < self._nodes:
            for call in calls:
                if call.done():
                    raise ReplayError(_DIED) from call.exception()
            time.sleep(0.02)
        proxies = list(self.client_manager().all().values())
        return {int(p.get_properties(GetPropertiesIns({}), None, None).properties["node"]): p for p in proxies}


class _GrpcGrid(JobGrid):
    """A thread for each node, so that every reply is timed as it arrives."""

    def __init__(self, proxies: dict[int, ClientProxy], notes: logs.ClientNotes) -> None:
        super().__init__(len(proxies))
        self._proxies = proxies
        self._threads = {node: ThreadPoolExecutor(1, "tracekit-node") for node in proxies}
        self._lost: set[int] = set()
        self._notes = notes

    def close(self) -> None:
        self.stop()
        for thread in self._threads.values():
            thread.shutdown(wait=False, cancel_futures=True)

    def get_node_ids(self) -> Iterable[int]:
        return [node for node in self.node_ids if node not in self._lost]

    def post(self, jobs: Sequence[MessageJob], deadline: float) -> None:
        for job in jobs:
            self._threads[job.node].submit(self._carry, job)

    def _carry(self, job: MessageJob) -> None:
        try:
            message = relay.addressed(compat.unpack(job.message), job.node)
            ins = FitIns(Parameters([compat.to_bytes(message)], "message"), {})
            reply = compat.from_bytes(self._proxies[job.node].fit(ins, None, None).parameters.tensors[0])
            relay.move_notes(reply, self._notes)
        except Exception as error:
            self._lost.add(job.node)
            reply = job.failure(compat.UNREACHABLE, f"The client's process died or lost its connection: {error!r}")
        self.receive(job, reply)


class _ClientShim(Client):
    def __init__(self, app: relay.RelayApp, node: int) -> None:
        self._app = app
        self._app.host()  # Loading the app is no part of the first round trip.
        self._node = Context(compat.RUN_ID, node, {}, RecordDict(), {})

    def get_properties(self, ins: GetPropertiesIns) -> GetPropertiesRes:
        return GetPropertiesRes(_OK, {"node": self._node.node_id})

    def fit(self, ins: FitIns) -> FitRes:
        reply = self._app(compat.from_bytes(ins.parameters.tensors[0]), self._node)
        return FitRes(_OK, Parameters([compat.to_bytes(reply)], "message"), 0, {})


def _connect(client: Callable[[], ClientApp], nodes: int, address: str, node: int) -> None:
    """In a worker's process: be `node` until the server has gone, which is the one to say why."""
    with suppress(RpcError, StopIteration):
        compat.start_client(address, _ClientShim(relay.RelayApp(client, nodes), node))
