"""Which jobs a free worker takes next."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from itertools import count

from tracekit_flower.engines.mailbox import Job

# Long enough to hide the cost of a trip to a worker, and short enough that no worker waits long for another.
_BATCH_SECONDS = 0.02


class Schedule:
    """The dearest job goes first, cheap jobs go together, and a node does one thing at a time, in order.

    With `shares`, each free worker takes an equal part of all that is waiting. The caller holds a lock.
    """

    def __init__(self, workers: int, shares: bool = False) -> None:
        self.workers, self.shares = workers, shares
        self._free = workers
        self._ready: list[tuple[float, int, Job]] = []
        self._behind: dict[int, deque[Job]] = {}  # Has a key for each node with a job that is ready or running.
        self._seconds_a_cost: dict[str, float] = {}
        self._order = count()

    def __bool__(self) -> bool:
        return bool(self._ready)

    def add(self, job: Job) -> None:
        if job.node in self._behind:
            self._behind[job.node].append(job)
        else:
            self._behind[job.node] = deque()
            self._make_ready(job)

    def take(self) -> list[Job]:
        if self._ready[0][2].alone:
            batch = [heapq.heappop(self._ready)[2]]
        else:
            batch = self._share() if self.shares else self._batch()
        self._free -= 1
        return batch

    def finish(self, batch: Sequence[Job], seconds: float | None = None) -> None:
        """Free the batch's worker and nodes, and learn from the time that it took."""
        self._free += 1
        if seconds is not None and (cost := sum(job.cost for job in batch)) > 0:
            self._seconds_a_cost[batch[0].kind] = seconds / cost
        for job in batch:
            if waiting := self._behind[job.node]:
                self._make_ready(waiting.popleft())
            else:
                del self._behind[job.node]

    def split(self, batch: Sequence[Job]) -> None:
        """Take back a batch that killed its worker. Its jobs will go one by one, so that only the culprit fails."""
        self._free += 1
        for job in batch:
            job.alone = True
            self._make_ready(job)

    def _make_ready(self, job: Job) -> None:
        heapq.heappush(self._ready, (-math.inf if job.alone else -job.cost, next(self._order), job))

    def _batch(self) -> list[Job]:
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

    def _share(self) -> list[Job]:
        """Deal the jobs, dearest first, each to the free worker that has least so far, and take the first hand."""
        loads = [(0.0, 0, hand) for hand in range(self._free)]
        batch, left = [], []
        for entry in sorted(self._ready):
            load, size, hand = loads[0]
            heapq.heapreplace(loads, (load + entry[2].cost, size + 1, hand))
            if hand == 0:
                batch.append(entry[2])
            else:
                left.append(entry)
        self._ready = left  # A sorted list is a heap.
        return batch
