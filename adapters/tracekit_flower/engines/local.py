"""The local engine: a Grid in this process that spreads its clients over the cores, with no Ray.

With one worker the clients run in this process, and otherwise in a pool. A `JobQueue` says which go next.
"""

import heapq
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from typing import TypeVar

from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from tracekit_flower import compat
from tracekit_flower.compat import Packed, Records
from tracekit_flower.engines import forkserver, logs, workers
from tracekit_flower.engines.grid import JobGrid, MessageJob, on_interrupt
from tracekit_flower.engines.host import Answers, Host
from tracekit_flower.engines.processes import usable_cores
from tracekit_flower.engines.workers import Worker, WorkerError

T = TypeVar("T")
_DIED = "The client's process died. It crashed, exited, or was killed (if memory ran out, try fewer --workers)."
# Long enough to hide the cost of a trip to a worker, and short enough that no worker waits long for another.
_BATCH_SECONDS = 0.02


def run(server: Callable[[Grid], T], client: Callable[[], ClientApp], nodes: int, size: int | None) -> T:
    size = min(size or usable_cores(), nodes)
    kind = _InlineGrid if size == 1 and not getattr(client, "isolated", False) else _PoolGrid
    with compat.server_identity():
        grid = kind(client, nodes, size)
        try:
            grid.open()
            with on_interrupt(grid.stop):
                return server(grid)
        finally:
            grid.close()


class _LocalGrid(JobGrid):
    """Keeps the nodes' states, so that any worker can play any node. A node with no state costs nothing."""

    def __init__(self, client: Callable[[], ClientApp], nodes: int, size: int) -> None:
        super().__init__(nodes)
        self.client = client
        self.queue = JobQueue(size, shares=getattr(client, "batched", False))
        self._states: dict[int, Records] = {}

    def open(self) -> None:
        """Get the clients ready."""

    def close(self) -> None:
        self.stop()

    def cost(self, message: Message) -> float:
        return float(self.client.cost(message)) if hasattr(self.client, "cost") else 1.0

    def request(self, batch: Sequence[MessageJob]) -> list[tuple[Packed, Records]]:
        """Each job's message, with its node's state."""
        return [(job.message, self._states.get(job.node, [])) for job in batch]

    def deliver(self, batch: Sequence[MessageJob], answers: Answers) -> None:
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
            self.queue.finish(batch, answers.seconds)
            self.changed.notify_all()


class _InlineGrid(_LocalGrid):
    """One worker: the thread that sends a message answers it. A client that has started cannot be cut short."""

    def open(self) -> None:
        self._host = Host(self.client, len(self.node_ids), self.queue.shares)
        self._turn = threading.Lock()

    def post(self, jobs: Sequence[MessageJob], deadline: float) -> None:
        with self.lock:
            self.queue.add(jobs)
        with self._turn:
            while self.queue and not self._stopped and time.time() < deadline:
                with self.lock:
                    batch = self.queue.take()
                self.deliver(batch, self._host.answer(self.request(batch)))
        for job in jobs:
            if job.reply is not None and job.reply.metadata.created_at > deadline:
                job.reply = None


class _PoolGrid(_LocalGrid):
    """Worker processes, each fed by a thread of its own."""

    def __init__(self, client: Callable[[], ClientApp], nodes: int, size: int) -> None:
        super().__init__(client, nodes, size)
        self._isolated = getattr(client, "isolated", False)
        self._load = partial(_load, workers.portable(client), nodes, self.queue.shares)
        self._posted = threading.Condition(self.lock)
        self._notes = logs.ClientNotes()
        self._workers: list[Worker] = []
        self._busy: set[Worker] = set()
        self._threads: list[threading.Thread] = []

    def open(self) -> None:
        for number in range(self.queue.workers):
            thread = threading.Thread(target=self._feed, name=f"tracekit-worker-{number}", daemon=True)
            thread.start()
            self._threads.append(thread)

    def close(self) -> None:
        with self.lock:
            self.stop()
            self._posted.notify_all()
            busy = set(self._busy)
            for worker in busy:
                worker.hang_up()
        for thread in self._threads:
            thread.join()
        for worker in busy:
            worker.kill()
        idle = [worker for worker in self._workers if worker not in busy]
        if self._isolated:
            workers.close_gently(idle)
        else:
            workers.spare.extend(idle)

    def post(self, jobs: Sequence[MessageJob], deadline: float) -> None:
        with self.lock:
            self.queue.add(jobs)
            self._posted.notify(len(jobs))

    def _feed(self) -> None:
        try:
            worker: Worker | None = self._new_worker()  # It loads the app while the server gets ready.
            while batch := self._next_batch():
                worker = self._carry(worker or self._new_worker(), batch)
                del batch
        except BaseException as error:
            self.stop(error)  # A fault here, such as no memory for a reply, must not leave the server waiting.

    def _new_worker(self) -> Worker:
        modules = [__name__, *forkserver.slow_imports()]
        with self.lock:
            if self._stopped:
                raise self._stopped
            worker = Worker(modules) if self._isolated else workers.spare_or_new(modules)
            self._workers.append(worker)
        with self._using(worker), suppress(WorkerError):  # If it has died, its first batch finds that out.
            worker.start(self._load)
        return worker

    def _next_batch(self) -> list[MessageJob]:
        with self.lock:
            self._posted.wait_for(lambda: self.queue or self._stopped)
            if self._stopped:
                return []
            batch = self.queue.take()
            if self.queue:
                self._posted.notify()
            return batch

    def _carry(self, worker: Worker, batch: list[MessageJob]) -> Worker | None:
        """Have `worker` answer `batch`. Returns the worker, unless that was the end of it."""
        try:
            with self._using(worker):
                answers = worker.call(partial(_answer, self.request(batch)), on_record=self._notes.add_record)
        except WorkerError as error:
            self._drop(worker, batch, f"{_DIED}\n{error}".strip())
            return None
        self.deliver(batch, answers)
        return worker

    @contextmanager
    def _using(self, worker: Worker) -> Iterator[None]:
        """Count `worker` as busy, so that `close` ends it. After an exception it stays so."""
        with self.lock:
            if self._stopped:
                raise self._stopped
            self._busy.add(worker)
        yield
        with self.lock:
            self._busy.remove(worker)

    def _drop(self, worker: Worker, batch: list[MessageJob], reason: str) -> None:
        with self.lock:
            self._workers.remove(worker)
            self._busy.remove(worker)
            worker.kill()
            if len(batch) > 1:
                self.queue.split(batch)
            else:
                batch[0].reply = batch[0].failure(compat.CRASHED, reason)
                self.queue.finish(batch)
                self.changed.notify_all()


_host: Host  # In a worker's process.


def _load(client: Callable[[], ClientApp], nodes: int, batched: bool) -> None:
    global _host
    _host = Host(client, nodes, batched)


def _answer(batch: Sequence[tuple[Packed, Records]]) -> Answers:
    answers = _host.answer(batch)
    sys.stdout.flush()
    return answers


class JobQueue:
    """Says which jobs a free worker takes next.

    The dearest job goes first, cheap jobs go together, and a node does one thing at a time, in order.
    With `shares`, each free worker takes an equal part of all that is waiting. The caller holds a lock.
    """

    def __init__(self, workers: int, shares: bool = False) -> None:
        self.workers, self.shares = workers, shares
        self._free = workers
        self._ready: list[tuple[float, int, MessageJob]] = []
        self._behind: dict[int, deque[MessageJob]] = {}  # Has a key for each node with a job that is ready or running.
        self._seconds_a_cost: dict[str, float] = {}
        self._order = count()

    def __bool__(self) -> bool:
        return bool(self._ready)

    def add(self, jobs: Sequence[MessageJob]) -> None:
        for job in jobs:
            if job.node in self._behind:
                self._behind[job.node].append(job)
            else:
                self._behind[job.node] = deque()
                self._make_ready(job)

    def take(self) -> list[MessageJob]:
        if self._ready[0][2].alone:
            batch = [heapq.heappop(self._ready)[2]]
        else:
            batch = self._share() if self.shares else self._batch()
        self._free -= 1
        return batch

    def finish(self, batch: Sequence[MessageJob], seconds: float | None = None) -> None:
        """Free the batch's worker and nodes, and learn from the time that it took."""
        self._free += 1
        cost = sum(job.cost for job in batch)
        if seconds is not None and cost > 0:
            self._seconds_a_cost[batch[0].kind] = seconds / cost
        for job in batch:
            if waiting := self._behind[job.node]:
                self._make_ready(waiting.popleft())
            else:
                del self._behind[job.node]

    def split(self, batch: Sequence[MessageJob]) -> None:
        """Take back a batch that killed its worker. Its jobs will go one by one, so that only the culprit fails."""
        self._free += 1
        for job in batch:
            job.alone = True
            self._make_ready(job)

    def _make_ready(self, job: MessageJob) -> None:
        heapq.heappush(self._ready, (-math.inf if job.alone else -job.cost, next(self._order), job))

    def _batch(self) -> list[MessageJob]:
        most = math.ceil(len(self._behind) / self.workers)
        batch = [heapq.heappop(self._ready)[2]]
        kind, cost = batch[0].kind, batch[0].cost
        rate = self._seconds_a_cost.get(kind, math.inf)
        while self._ready and len(batch) < most:
            job = self._ready[0][2]
            cost += job.cost
            if job.kind != kind or not cost * rate <= _BATCH_SECONDS:
                break
            batch.append(heapq.heappop(self._ready)[2])
        return batch

    def _share(self) -> list[MessageJob]:
        """Give the jobs, dearest first, each to the free worker that has least so far. Returns the first one's part."""
        loads = [(0.0, 0, worker) for worker in range(self._free)]
        batch, left = [], []
        for entry in sorted(self._ready):
            load, size, worker = loads[0]
            heapq.heapreplace(loads, (load + entry[2].cost, size + 1, worker))
            if worker == 0:
                batch.append(entry[2])
            else:
                left.append(entry)
        self._ready = left  # A sorted list is a heap.
        return batch
