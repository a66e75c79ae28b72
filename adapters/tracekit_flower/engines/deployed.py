"""The inside of a SuperLink deployment: a Flower app that runs the caller's server and client.

The two come pickled in a private folder. The server reports through a pipe there: its process id, that the nodes are
online, its log records, and at last its result or exception.
"""

import logging
import os
import pickle
import signal
import threading
import traceback
from pathlib import Path
from typing import Any

import cloudpickle
from flwr.app import Context
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from tracekit.errors import ReplayError
from tracekit_flower.engines import logs
from tracekit_flower.engines.interrupts import on_interrupt
from tracekit_flower.engines.relay import RelayApp, RelayGrid

SERVER, CLIENT, REPORTS = "server.pickle", "client.pickle", "reports"
_POLL_SECONDS = 0.2


def client_app(folder: str) -> ClientApp:
    return RelayApp(pickle.loads(Path(folder, CLIENT).read_bytes()))


def server_app(folder: str) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        _serve(Path(folder), grid)

    return app


def _serve(folder: Path, inner: Grid) -> None:
    lock = threading.RLock()
    with (folder / REPORTS).open("wb") as pipe:

        def report(kind: str, value: Any = None) -> None:
            data = cloudpickle.dumps((kind, value))
            with lock:
                pipe.write(data)
                pipe.flush()

        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)  # Flower's own handler exits at once.
            report("process", os.getpid())
            with logs.forwarded(lambda record: report("log", record), logging.DEBUG):
                briefing = pickle.loads((folder / SERVER).read_bytes())
                server = briefing.load()
                grid = RelayGrid(inner, briefing.nodes, _POLL_SECONDS, logs.Echo())
                report("online")
                with on_interrupt(grid.stop):
                    result = server(grid)
            report("result", result)
        except BaseException as error:
            report("error", (_portable(error), traceback.format_exc()))


def _portable(error: BaseException) -> BaseException:
    try:
        pickle.loads(cloudpickle.dumps(error))
    except Exception:
        return ReplayError(f"The server failed: {error!r}")
    return error
