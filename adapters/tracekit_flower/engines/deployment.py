"""The superlink engine: the caller's server and client as a Flower app, on a SuperLink and SuperNodes of our own."""

import logging
import os
import pickle
import signal
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import tomli_w
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.errors import ReplayError, TracekitError
from tracekit_flower.engines import deployed
from tracekit_flower.engines.briefing import brief
from tracekit_flower.engines.host import node_config
from tracekit_flower.engines.processes import failure
from tracekit_flower.engines.superlink import LocalSuperLink, local_superlink

T = TypeVar("T")
MOST_NODES = 100  # Each is three processes when it works.
_FAREWELL_SECONDS = 60


def run(server: Callable[[Grid], T], client: Callable[[], ClientApp], nodes: int) -> T:
    if nodes > MOST_NODES:
        raise TracekitError(
            f"A SuperLink deployment starts a SuperNode for each client, at most {MOST_NODES}, and this fleet has "
            f"{nodes:,}. Use fewer clients, or `tracekit replay`."
        )
    briefings = {deployed.SERVER: brief(server, nodes), deployed.CLIENT: brief(client, nodes)}
    with local_superlink([node_config(partition, nodes) for partition in range(nodes)]) as link:
        for name, briefing in briefings.items():
            (link.folder / name).write_bytes(pickle.dumps(replace(briefing, environment=None, batched=False)))
        reports = _Reports(link.folder / deployed.REPORTS)
        try:
            _watch(link, link.submit(_write_app(link)), reports)
        except (KeyboardInterrupt, ReplayError) as error:
            # Interrupted, the server can still finish its files. After Ctrl-C it also has the last word.
            if not reports.interrupt() or isinstance(error, ReplayError):
                raise
        finally:
            reports.close()
        if "result" in reports.said:
            return reports.said["result"]
        if "error" in reports.said:
            raised, where = reports.said["error"]
            raise raised from ReplayError(f"In the ServerApp's process:\n{where}")
        raise failure("The ServerApp's process died.", link.log("run"))


def _watch(link: LocalSuperLink, submission: subprocess.Popen[bytes], reports: "_Reports") -> None:
    while not reports.ended.wait(0.1):
        link.check(nodes="online" not in reports.said)  # Later on, a lost node is the server's business.
        if submission.poll() is not None and not reports.ended.wait(1) and "process" not in reports.said:
            raise failure("`flwr run` ended before the ServerApp started.", link.log("run"))


def _write_app(link: LocalSuperLink) -> Path:
    app = link.folder / "app"
    app.mkdir()
    flower: dict[str, Any] = {
        "app": {
            "publisher": "tracekit",
            "components": {"serverapp": "tracekit_deployment:server", "clientapp": "tracekit_deployment:client"},
        }
    }
    if find_spec("flwr.cli.flower_config") is None:  # Older releases look for the connection in the app.
        flower["federations"] = {"default": link.name, link.name: link.connection}
    project = {"project": {"name": "tracekit-deployment", "version": "1.0.0"}, "tool": {"flwr": flower}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    (app / "tracekit_deployment.py").write_text(
        f"from {deployed.__name__} import client_app, server_app\n\n"
        f"server = server_app({str(link.folder)!a})\nclient = client_app({str(link.folder)!a})\n"
    )
    return app


class _Reports:
    """Listens to the server from a thread, where Ctrl-C cannot cut a report in two."""

    def __init__(self, pipe: Path) -> None:
        os.mkfifo(pipe)
        self.said: dict[str, Any] = {}
        self.ended = threading.Event()
        self._pipe = pipe
        threading.Thread(target=self._listen, name="tracekit-reports", daemon=True).start()

    def interrupt(self) -> bool:
        """Pass on Ctrl-C, and tell whether the server then came to an end."""
        if "process" not in self.said:
            return False
        if not self.ended.is_set():
            with suppress(ProcessLookupError):
                os.kill(self.said["process"], signal.SIGINT)
        return self.ended.wait(_FAREWELL_SECONDS)

    def close(self) -> None:
        """Free the thread if it is still waiting for a server to open the pipe."""
        with suppress(OSError):
            os.close(os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK))

    def _listen(self) -> None:
        try:
            with suppress(EOFError, FileNotFoundError), self._pipe.open("rb") as pipe:
                while not self.said.keys() & {"result", "error"}:
                    kind, value = pickle.load(pipe)
                    if kind != "log":
                        self.said[kind] = value
                    elif (logger := logging.getLogger(value.name)).isEnabledFor(value.levelno):
                        logger.handle(value)
        except BaseException as error:
            self.said["error"] = error, "Its report could not be read."
        finally:
            self.ended.set()
