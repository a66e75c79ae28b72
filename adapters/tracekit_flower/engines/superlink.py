"""The superlink engine: the caller's server and client as a Flower app, on a SuperLink and SuperNodes of our own.

The two reach the app pickled, in a private folder. The server reports through a pipe there: its process id, that the
nodes are online, its log records, and at last its result or exception. `local_superlink` runs any other app too.
"""

import logging
import os
import pickle
import re
import signal
import subprocess
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import tomli_w
from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from tracekit.errors import ReplayError, TracekitError
from tracekit_flower import compat
from tracekit_flower.engines import logs, processes
from tracekit_flower.engines.grid import on_interrupt
from tracekit_flower.engines.host import node_config
from tracekit_flower.engines.launcher import flower_command, flower_environment
from tracekit_flower.engines.processes import LOOPBACK, ONE_THREAD, ProcessGroup, failure, free_address, is_listening
from tracekit_flower.engines.relay import RelayApp, RelayGrid
from tracekit_flower.engines.workers import portable

T = TypeVar("T")
MOST_NODES = 100  # Each is three processes when it works.
_SERVER, _CLIENT, _REPORTS = "server.pickle", "client.pickle", "reports"
_START_SECONDS, _STOP_SECONDS, _POLL_SECONDS = 300, 60, 0.2


def run(server: Callable[[Grid], T], client: Callable[[], ClientApp], nodes: int) -> T:
    if nodes > MOST_NODES:
        raise TracekitError(
            f"A SuperLink deployment starts a SuperNode for each client, at most {MOST_NODES}, and this fleet has "
            f"{nodes:,}. Use fewer clients, or `tracekit replay`."
        )
    functions = {_SERVER: portable(server), _CLIENT: portable(client)}
    with local_superlink([node_config(partition, nodes) for partition in range(nodes)]) as link:
        for name, function in functions.items():
            (link.folder / name).write_bytes(pickle.dumps((replace(function, environment=None), nodes)))
        reports = _Reports(link.folder / _REPORTS)
        try:
            _watch(link, link.submit(_write_app(link)), reports)
        except (KeyboardInterrupt, ReplayError) as error:
            # Interrupted, the server can still finish its files. After Ctrl-C it also has the last word.
            if not reports.interrupt() or isinstance(error, ReplayError):
                raise
        finally:
            reports.close()
        if "result" in reports.received:
            return reports.received["result"]
        if "error" in reports.received:
            raised, where = reports.received["error"]
            raise raised from ReplayError(f"In the ServerApp's process:\n{where}")
        raise failure("The ServerApp's process died.", link.log("run"))


def _watch(link: "LocalSuperLink", submission: subprocess.Popen[bytes], reports: "_Reports") -> None:
    while not reports.ended.wait(0.1):
        link.check(nodes="online" not in reports.received)  # Later on, a lost node is the server's business.
        if submission.poll() is not None and not reports.ended.wait(1) and "process" not in reports.received:
            raise failure("`flwr run` ended before the ServerApp started.", link.log("run"))


def _write_app(link: "LocalSuperLink") -> Path:
    app = link.folder / "app"
    app.mkdir()
    flower: dict[str, Any] = {
        "app": {
            "publisher": "tracekit",
            "components": {"serverapp": "tracekit_deployment:server", "clientapp": "tracekit_deployment:client"},
        }
    }
    if compat.reads_connections_from_app():
        flower["federations"] = {"default": link.name, link.name: link.connection}
    project = {"project": {"name": "tracekit-deployment", "version": "1.0.0"}, "tool": {"flwr": flower}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    (app / "tracekit_deployment.py").write_text(
        f"from {__name__} import client_app, server_app\n\n"
        f"server = server_app({str(link.folder)!a})\nclient = client_app({str(link.folder)!a})\n"
    )
    return app


class _Reports:
    """Listens to the server from a thread, where Ctrl-C cannot cut a report in two."""

    def __init__(self, pipe: Path) -> None:
        os.mkfifo(pipe)
        self.received: dict[str, Any] = {}
        self.ended = threading.Event()
        self._pipe = pipe
        threading.Thread(target=self._listen, name="tracekit-reports", daemon=True).start()

    def interrupt(self) -> bool:
        """Pass on Ctrl-C, and tell whether the server then came to an end."""
        if "process" not in self.received:
            return False
        if not self.ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.received["process"], signal.SIGINT)
        return self.ended.wait(_STOP_SECONDS)

    def close(self) -> None:
        """Free the thread if it is still waiting for a server to open the pipe."""
        with suppress(OSError):
            os.close(os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK))

    def _listen(self) -> None:
        try:
            with suppress(EOFError, FileNotFoundError), self._pipe.open("rb") as pipe:
                while not self.received.keys() & {"result", "error"}:
                    kind, value = pickle.load(pipe)
                    if kind != "log":
                        self.received[kind] = value
                    elif logging.getLogger(value.name).isEnabledFor(value.levelno):
                        logging.getLogger(value.name).handle(value)
        except BaseException as error:
            self.received["error"] = error, "Its report could not be read."
        finally:
            self.ended.set()


def client_app(folder: str) -> ClientApp:
    """The ClientApp that Flower runs on each SuperNode."""
    return RelayApp(*pickle.loads(Path(folder, _CLIENT).read_bytes()))


def server_app(folder: str) -> ServerApp:
    """The ServerApp that Flower runs on the SuperLink."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        _serve(Path(folder), grid)

    return app


def _serve(folder: Path, inner: Grid) -> None:
    lock = threading.RLock()
    with (folder / _REPORTS).open("wb") as pipe:

        def report(kind: str, value: Any = None) -> None:
            data = cloudpickle.dumps((kind, value))
            with lock:
                pipe.write(data)
                pipe.flush()

        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Flower's own handler exits at once.
            report("process", os.getpid())
            with logs.forwarded(lambda record: report("log", record), logging.DEBUG):
                function, nodes = pickle.loads((folder / _SERVER).read_bytes())
                server = function.load()
                grid = RelayGrid(inner, nodes, _POLL_SECONDS)
                report("online")
                with on_interrupt(grid.stop):
                    result = server(grid)
            report("result", result)
        except BaseException as error:
            report("error", (_picklable(error), traceback.format_exc()))


def _picklable(error: BaseException) -> BaseException:
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return ReplayError(f"The server failed: {error!r}")
    return error


@contextmanager
def local_superlink(node_configs: Sequence[Mapping[str, Any]]) -> Iterator["LocalSuperLink"]:
    """A SuperLink that is listening, and a SuperNode for each config on its way to it. Nothing outlives the block."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="tracekit-", ignore_cleanup_errors=True)))
        group = ProcessGroup(folder)
        stack.callback(group.close, patience=2)
        link = LocalSuperLink(folder, group, stack)
        for config in node_configs:
            link.start_node(config)
        yield link


class LocalSuperLink:
    """`flwr run APP <name>`, in `environment`, runs an app on it. `nodes` are the SuperNodes' processes."""

    name = "tracekit"

    def __init__(self, folder: Path, group: ProcessGroup, stack: ExitStack) -> None:
        self.folder = folder
        self.environment = {**flower_environment(processes.environment()), "FLWR_HOME": str(folder / "home")}
        self.nodes: list[subprocess.Popen[bytes]] = []
        self._group, self._stack = group, stack
        apis = ["--fleet-api-address", "--control-api-address", "--serverappio-api-address"]
        arguments, ports = self._choose_ports("flower-superlink", "--port", *apis)
        self._process = self._launch("superlink", "flower-superlink", "--insecure", *arguments)
        # Releases have moved their APIs from ports of their own to the one of `--port`, which opens last.
        self._wait_for([ports["--port"]] if "--port" in ports else list(ports.values()))
        self._fleet = _address(ports, "--fleet-api-address")
        self.connection = {"address": _address(ports, "--control-api-address"), "insecure": True}
        (folder / "home").mkdir(exist_ok=True)
        settings = {"superlink": {"default": self.name, self.name: self.connection}}
        (folder / "home" / "config.toml").write_text(tomli_w.dumps(settings))

    def start_node(self, config: Mapping[str, Any]) -> subprocess.Popen[bytes]:
        """Start one more SuperNode, and return without waiting for it to connect."""
        name = f"supernode-{len(self.nodes)}"
        settings = self.folder / f"{name}.toml"
        settings.write_text(tomli_w.dumps(config), encoding="utf-8")
        arguments, _ = self._choose_ports("flower-supernode", "--port", "--clientappio-api-address")
        arguments += ["--insecure", "--superlink", self._fleet, "--node-config", str(settings)]
        # Nodes that shared a home would install the same app into it at the same time.
        node = self._launch(name, "flower-supernode", *arguments, FLWR_HOME=str(self.folder / name), **ONE_THREAD)
        self.nodes.append(node)
        return node

    def submit(self, app: Path) -> subprocess.Popen[bytes]:
        """Start `flwr run` on `app`. The process ends when the run does, and writes to the log "run"."""
        return self._launch("run", "flwr", "run", str(app), self.name, "--stream")

    def log(self, name: str) -> Path:
        """The output of "superlink", "supernode-0" and so on, or "run"."""
        return self.folder / f"{name}.log"

    def check(self, nodes: bool = True) -> None:
        """Raise an error if the SuperLink, or else one of the nodes, has stopped."""
        if self._process.poll() is not None:
            raise failure("The SuperLink stopped.", self.log("superlink"))
        for number, node in enumerate(self.nodes if nodes else ()):
            if node.poll() is not None:
                raise failure(f"SuperNode {number} stopped.", self.log(f"supernode-{number}"))

    def _wait_for(self, ports: list[str]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not all(map(is_listening, ports)):
            self.check()
            if time.monotonic() > deadline:
                raise failure(f"The SuperLink did not start in {_START_SECONDS} s.", self.log("superlink"))
            time.sleep(0.1)

    def _choose_ports(self, program: str, *flags: str) -> tuple[list[str], dict[str, str]]:
        """A free port for each of `flags` that this release has: as arguments, and by flag."""
        arguments, ports = [], {}
        for flag in flags:
            if flag in _flags(program):
                address = self._stack.enter_context(free_address())
                ports[flag] = address.split(":")[1]
                arguments += ["--host", LOOPBACK, flag, ports[flag]] if flag == "--port" else [flag, address]
        return arguments, ports

    def _launch(self, name: str, program: str, *arguments: str, **variables: str) -> subprocess.Popen[bytes]:
        command = flower_command(program, *arguments)
        with self.log(name).open("ab") as log:
            return self._group.start(command, env={**self.environment, **variables}, stdout=log, stderr=log)


def _address(ports: Mapping[str, str], flag: str) -> str:
    """Where a running SuperLink serves the API of `flag`."""
    port = ports[flag] if flag in ports and is_listening(ports[flag]) else ports["--port"]
    return f"{LOOPBACK}:{port}"


@cache
def _flags(program: str) -> frozenset[str]:
    """The options that this release of `program` has."""
    variables = flower_environment(processes.environment())
    command = flower_command(program, "--help")
    shown = subprocess.run(command, env=variables, capture_output=True, text=True, process_group=0)
    if shown.returncode:
        raise TracekitError(f"{program} does not start:\n{shown.stderr[-2000:]}")
    return frozenset(re.findall(r"^ +(--[\w-]+)", shown.stdout, re.MULTILINE))
