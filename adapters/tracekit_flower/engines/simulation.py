"""The flower engine: Flower's own simulation runtime, on a Ray of our own or on a running cluster.

Ray and the runtime live in a process of their own (see `driver`), because they take over signals, read their settings
once at import, and can hang beyond the reach of Ctrl-C. The server stays here, and its messages are passed across.
"""

import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import TypeVar

from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit.errors import TracekitError
from tracekit_flower import compat
from tracekit_flower.engines import driver, logs
from tracekit_flower.engines.briefing import brief
from tracekit_flower.engines.interrupts import on_interrupt
from tracekit_flower.engines.lines import BROKEN, Line
from tracekit_flower.engines.mailbox import Job, Mailbox
from tracekit_flower.engines.processes import failure, usable_cores
from tracekit_flower.engines.workers import Worker
from tracekit_flower.project import stage

T = TypeVar("T")
_JOIN_SECONDS = 180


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
    briefing = replace(brief(client, nodes), batched=False)
    with tempfile.TemporaryDirectory(prefix="tracekit-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        packages = [] if address is None else stage(ship, scratch)
        log = scratch / driver.LOG
        log.touch()
        worker = Worker(scratch, modules=[])
        try:
            _start(worker.line, driver.Orders(briefing, scratch, workers, address, packages), log)
            with compat.server_identity():
                grid = _BridgeGrid(nodes, worker.line, log)
                try:
                    with on_interrupt(grid.stop):
                        return server(grid)
                finally:
                    grid.stop()
                    worker.hang_up()
                    grid.listener.join()
        finally:
            worker.kill(patience=2)


def _start(line: Line, orders: driver.Orders, log: Path) -> None:
    where = "Ray" if orders.address is None else f"the Ray cluster at {orders.address}"
    try:
        line.send(partial(driver.drive, orders))
        line.socket.settimeout(_JOIN_SECONDS)
        refusal = line.receive()
        line.socket.settimeout(None)
        refusal = refusal or line.receive()  # Registering a large fleet takes Flower as long as it takes.
    except TimeoutError:
        raise failure(f"There was no answer from {where} in {_JOIN_SECONDS} s.", log) from None
    except BROKEN:
        raise failure(f"Flower's simulation runtime could not start on {where}.", log) from None
    if refusal:
        raise TracekitError(refusal)


class _BridgeGrid(Mailbox):
    def __init__(self, nodes: int, line: Line, log: Path) -> None:
        super().__init__(nodes)
        self._line, self._log = line, log
        self._sending = threading.Lock()
        self._numbers = count()
        self._away: dict[int, Job] = {}
        self.listener = threading.Thread(target=self._listen, name="tracekit-ray", daemon=True)
        self.listener.start()

    def post(self, jobs: Sequence[Job], deadline: float) -> None:
        with self._sending:
            numbered = {next(self._numbers): job for job in jobs}
            self._away.update(numbered)
            try:
                self._line.send([(number, job.message) for number, job in numbered.items()])
            except BROKEN:
                self.listener.join()  # It says why.

    def _listen(self) -> None:
        echo = logs.Echo()
        try:
            while True:
                replies, said = self._line.receive()
                echo(said)
                while replies:
                    number, packed = replies.pop()
                    self.receive(self._away.pop(number), compat.unpack(packed))
        except BROKEN:
            self.stop(failure("Flower's simulation runtime stopped.", self._log))
        except BaseException as error:
            self.stop(error)
