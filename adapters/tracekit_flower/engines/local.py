"""The local engine: a Grid in this process that spreads its clients over the cores, with no Ray."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit_flower import compat
from tracekit_flower.compat import Packed, Records
from tracekit_flower.engines import logs, workers
from tracekit_flower.engines.briefing import brief
from tracekit_flower.engines.host import Answers, Host
from tracekit_flower.engines.interrupts import on_interrupt
from tracekit_flower.engines.lines import BROKEN
from tracekit_flower.engines.mailbox import Job, Mailbox
from tracekit_flower.engines.processes import usable_cores
from tracekit_flower.engines.schedule import Schedule

T = TypeVar("T")
_DIED = "The client's process died. It crashed, exited, or was killed (if memory ran out, try fewer --workers)."


def run(server: Callable[[Grid], T], client: Callable[[], ClientApp], nodes: int, size: int | None) -> T:
    size = min(size or usable_cores(), nodes)
    kind = _Inline if size == 1 and not getattr(client, "isolated", False) else _Pooled
    with compat.server_identity():
        grid = kind(client, nodes, size)
        try:
            grid.open()
            with on_interrupt(grid.stop):
                return server(grid)
        finally:
            grid.close()


class _LocalGrid(Mailbox):
    """Keeps the nodes' states, so that any worker can play any node. A node with no state costs nothing."""

    def __init__(self, client: Callable[[], ClientApp], nodes: int, size: int) -> None:
        super().__init__(nodes)
        self.client = client
        self.schedule = Schedule(size, shares=getattr(client, "batched", False))
        self._states: dict[int, Records] = {}

    def open(self) -> None:
        """Get the clients ready."""

    def close(self) -> None:
        self.stop()

    def cost(self, message: Message) -> float:
        return float(self.client.cost(message)) if hasattr(self.client, "cost") else 1.0

    def request(self, batch: Sequence[Job]) -> list[tuple[Packed, Records]]:
        return [(job.message, self._states.get(job.node, [])) for job in batch]

    def deliver(self, batch: Sequence[Job], answers: Answers) -> None:
        replies = [compat.unpack(packed) for packed, _ in answers.replies]
        with self.lock:
            for job, reply, (_, state) in zip(batch, replies, answers.replies, strict=True):
                compat.stamp(reply)
                if job.reply is None and reply.metadata.created_at < job.expires:
                    job.reply = reply
                if state:
                    self._states[job.node] = state
                elif state is not None:
                    self._states.pop(job.node, None)
            self.schedule.finish(batch, answers.seconds)
            self.changed.notify_all()


class _Inline(_LocalGrid):
    """One worker: the thread that sends a message answers it. A client that has started cannot be cut short."""

    def open(self) -> None:
        self._host = Host(self.client, len(self.node_ids), self.schedule.shares)
        self._turn = threading.Lock()

    def post(self, jobs: Sequence[Job], deadline: float) -> None:
        with self.lock:
            for job in jobs:
                self.schedule.add(job)
        with self._turn:
            while self.schedule and not self._stopped and time.time() < deadline:
                with self.lock:
                    batch = self.schedule.take()
                self.deliver(batch, self._host.answer(self.request(batch)))
        for job in jobs:
            if job.reply is not None and job.reply.metadata.created_at > deadline:
                job.reply = None


class _Pooled(_LocalGrid):
    """Worker processes, each fed by a thread of its own."""

    def open(self) -> None:
        self._isolated = getattr(self.client, "isolated", False)
        self._posted = threading.Condition(self.lock)
        self._workers: dict[int, workers.Worker] = {}
        self._busy: set[int] = set()
        self._echo = logs.Echo()
        self._threads: list[threading.Thread] = []
        self._briefing = brief(self.client, len(self.node_ids))
        for seat in range(self.schedule.workers):
            thread = threading.Thread(target=self._feed, args=(seat,), name=f"tracekit-worker-{seat}", daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        with self.lock:
            self.stop()
            self._posted.notify_all()
            busy = [self._workers[seat] for seat in self._busy if seat in self._workers]
            for worker in busy:
                worker.hang_up()
        for thread in self._threads:
            thread.join()
        for worker in busy:
            worker.kill()
        idle = [worker for worker in self._workers.values() if worker not in busy]
        (workers.dismiss if self._isolated else workers.keep)(idle)

    def post(self, jobs: Sequence[Job], deadline: float) -> None:
        with self.lock:
            for job in jobs:
                self.schedule.add(job)
            self._posted.notify(len(jobs))

    def _feed(self, seat: int) -> None:
        try:
            self._carry(seat, [])  # The worker loads the app while the server gets ready.
            while batch := self._next(seat):
                self._carry(seat, batch)
                del batch
        except (
            BaseException
        ) as error:  # A fault here, such as no memory for a reply, must not leave the server waiting.
            self.stop(error)

    def _next(self, seat: int) -> list[Job]:
        with self.lock:
            self._busy.discard(seat)
            self._posted.wait_for(lambda: self.schedule or self._stopped)
            if self._stopped:
                return []
            self._busy.add(seat)
            batch = self.schedule.take()
            if self.schedule:
                self._posted.notify()
            return batch

    def _carry(self, seat: int, batch: list[Job]) -> None:
        try:
            line = self._worker(seat).line
            if not batch:
                return
            line.send(self.request(batch))
            answers, said = line.receive()
        except BROKEN:
            if seat not in self._workers:
                raise
            self._bury(seat, batch)
            return
        with self.lock:
            self._busy.discard(seat)
        self._echo(said)
        self.deliver(batch, answers)

    def _worker(self, seat: int) -> workers.Worker:
        if seat not in self._workers:
            with self.lock:
                if self._stopped:
                    raise self._stopped
                self._workers[seat] = workers.Worker() if self._isolated else workers.hire()
                self._busy.add(seat)
            self._workers[seat].line.send(self._briefing)
        return self._workers[seat]

    def _bury(self, seat: int, batch: list[Job]) -> None:
        with self.lock:
            self._workers.pop(seat).kill()
            if len(batch) > 1:
                self.schedule.split(batch)
            elif batch:
                batch[0].reply = batch[0].failure(compat.CRASHED, _DIED)
                self.schedule.finish(batch)
                self.changed.notify_all()
