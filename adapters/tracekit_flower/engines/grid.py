"""The server's end of an engine: a Grid that takes messages as jobs, and Ctrl-C for the threads that wait on one."""

import math
import signal
import sys
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from tracekit.errors import ReplayError
from tracekit.patches import patched
from tracekit_flower import compat
from tracekit_flower.compat import Packed

# Callers of `pull_messages` sleep between tries. Waiting a moment here saves them that when clients are quick.
_PULL_SECONDS = 0.02


@dataclass(slots=True, eq=False)
class MessageJob:
    """A message on its way, as it was when it was pushed."""

    message: Packed
    node: int
    kind: str
    expires: float
    cost: float = 1.0
    alone: bool = False
    reply: Message | None = None

    def failure(self, code: int, reason: str) -> Message:
        return compat.error_reply(compat.unpack(self.message), code, reason)


class JobGrid(Grid):
    """A thread-safe Grid whose replies come in the order asked for.

    A subclass carries the jobs: it sets each one's `reply` and notifies `changed`.
    """

    def __init__(self, nodes: int) -> None:
        self.node_ids = range(compat.FIRST_NODE, compat.FIRST_NODE + nodes)
        self.lock = threading.RLock()
        self.changed = threading.Condition(self.lock)
        self._run = compat.new_run()
        self._jobs: dict[str, MessageJob] = {}
        self._stopped: BaseException | None = None

    @abstractmethod
    def post(self, jobs: Sequence[MessageJob], deadline: float) -> None:
        """Set `jobs` going. Nobody waits for their replies after the time `deadline`."""

    def cost(self, message: Message) -> float:
        return 1.0

    def stop(self, cause: BaseException | None = None) -> None:
        """Raise `cause` in every thread that waits for a reply, now or later."""
        with self.changed:
            self._stopped = self._stopped or cause or ReplayError("The run has ended, and its nodes are gone.")
            self.changed.notify_all()

    def receive(self, job: MessageJob, reply: Message) -> None:
        """Take a reply that has just come over a network, and date it now, so that round trips are real."""
        reply = compat.reply_like(reply, compat.unpack(job.message))
        with self.changed:
            if job.reply is None and time.time() < job.expires:
                job.reply = reply
            self.changed.notify_all()

    def set_run(self, run: Any) -> None:
        self._run = run

    @property
    def run(self) -> Any:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(self.node_ids)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        jobs = self._accept(messages, math.inf)
        with self.lock:
            self._jobs.update(jobs)
        return list(jobs)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked = list(message_ids)
        with self.lock:
            jobs = {key: self._jobs[key] for key in asked if key in self._jobs}
            self._wait(jobs.values(), time.time() + _PULL_SECONDS)
            replies = {key: job.reply for key, job in jobs.items() if job.reply is not None and key in self._jobs}
            for key in replies:
                del self._jobs[key]
            return list(replies.values())

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        deadline = math.inf if timeout is None else time.time() + timeout
        jobs = self._accept(messages, deadline).values()
        with self.lock:
            self._wait(jobs, deadline)
            return [job.reply for job in jobs if job.reply is not None]

    def _accept(self, messages: Iterable[Message], deadline: float) -> dict[str, MessageJob]:
        if self._stopped:
            raise self._stopped
        jobs = {}
        seen: dict[int, Any] = {}
        for message in list(messages):  # The list keeps alive the records whose addresses `seen` holds.
            key = compat.stamp(message)
            about = message.metadata
            expires = about.created_at + about.ttl
            job = jobs[key] = MessageJob(compat.pack(message, seen), about.dst_node_id, about.message_type, expires)
            if job.node in self.node_ids:
                job.cost = self.cost(message)
            else:
                job.reply = job.failure(compat.UNREACHABLE, f"There is no node {job.node}.")
        self.post([job for job in jobs.values() if job.reply is None], deadline)
        return jobs

    def _wait(self, jobs: Iterable[MessageJob], deadline: float) -> None:
        for job in jobs:
            while job.reply is None:
                if self._stopped:
                    raise self._stopped
                now = time.time()
                if now >= job.expires:
                    job.reply = job.failure(compat.EXPIRED, "The message expired before its node replied.")
                elif now >= deadline:
                    break
                else:
                    self.changed.wait(min(job.expires - now, deadline - now, threading.TIMEOUT_MAX))


@contextmanager
def on_interrupt(stop: Callable[[BaseException], None]) -> Iterator[None]:
    """When Ctrl-C interrupts the main thread, also call `stop` with an exception for the others.

    Flower's legacy layer waits for those before it stops.
    """
    before = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(before):
        yield
        return

    def interrupt(number: int, frame: FrameType | None) -> None:
        try:
            before(number, frame)
        except KeyboardInterrupt:
            stop(KeyboardInterrupt())
            raise

    def report(lost: Any) -> None:
        # Python drops an interrupt that falls into a finalizer, and prints it. `stop` ends the run all the same.
        if not isinstance(lost.exc_value, KeyboardInterrupt):
            report_before(lost)

    report_before = sys.unraisablehook
    with patched(sys, "unraisablehook", report):
        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)
