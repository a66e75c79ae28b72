"""Workers: child processes that call functions for this one. Engines, sandboxes and studies all run on them.

The caller holds a `Worker`, and the process runs `serve`. During a call, log records and calls of the caller's
callbacks travel back, and at last the function's result or exception.
"""

import atexit
import faulthandler
import logging
import os
import pickle
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib import invalidate_caches
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle
import numpy as np

from tracekit.errors import TracekitError
from tracekit_flower import compat
from tracekit_flower.engines import forkserver, logs
from tracekit_flower.engines.processes import ONE_THREAD, ProcessGroup, environment, is_open

T = TypeVar("T")
log = logging.getLogger("tracekit")
OnRecord = Callable[[logging.LogRecord], object]
_EXIT_SECONDS = 10
_BUFFER_BYTES = 1 << 22
# What either side raises in the other. Anything else is a fault of ours, or of the caller's own callback.
_PASSED_ON = (TracekitError, OSError, KeyboardInterrupt)

compat.check_private_names()  # Every engine imports this module, and none may start on a Flower that lacks them.


class WorkerError(Exception):
    """A function raised an exception that is not passed on. The message is its traceback."""


class WorkerDiedError(WorkerError):
    """The process crashed, exited, or was killed."""


class Worker:
    """A process that starts with the `modules` imported, and whatever it starts in turn.

    If the caller dies, they all end and the `scratch` folders are deleted.
    """

    def __init__(self, modules: Sequence[str], *scratch: Path) -> None:
        self._group = ProcessGroup(*scratch)
        self._connection = _Connection(forkserver.fork(__name__, modules, self._group))
        self._background = ThreadPoolExecutor(1, "tracekit-call")
        self.is_busy = False
        """Whether a call has started whose end has not been seen."""

    def call(self, function: Callable[..., T], *callbacks: Callable[..., Any], on_record: OnRecord = log.handle) -> T:
        """Return what `function` returns there, or raise what it raises. It is given stand-ins for the `callbacks`.

        It travels by plain pickle, so a closure, or anything from the user's script, needs `portable`.
        """
        self._wait((), on_record)
        self.start(function, len(callbacks))
        result: T = self._wait(callbacks, on_record)
        return result

    def start(self, function: Callable[..., object], callbacks: int = 0) -> None:
        """Start a call, and leave it to the next one to wait for its end."""
        self._wait((), log.handle)
        self.is_busy = True
        self._connection.send((function, callbacks, log.getEffectiveLevel()))

    def submit(self, function: Callable[..., T], *callbacks: Callable[..., Any], **options: Any) -> Future[T]:
        """Make a `call` from a thread of this worker's own."""
        return self._background.submit(partial(self.call, function, *callbacks, **options))

    def receive_descriptors(self) -> list[int]:
        """Take what the function that was started gives to `send_descriptors`."""
        with _death_detected():
            data, descriptors, _, _ = socket.recv_fds(self._connection.socket, 1, 1)
        if not data:
            raise WorkerDiedError
        return descriptors

    def hang_up(self) -> None:
        """Wake any thread that is waiting for this worker, with a WorkerDiedError."""
        with suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_RDWR)

    def kill(self, patience: float = 0) -> None:
        """End the process, and give its children up to `patience` seconds to vanish."""
        self._group.close(patience)
        self.hang_up()
        self._background.shutdown()
        self._connection.close()

    def _wait(self, callbacks: Sequence[Callable[..., Any]], on_record: OnRecord) -> Any:
        """Follow the call that was started, if any, to its end."""
        while self.is_busy:
            kind, value = self._connection.receive()
            if kind == "record":
                on_record(value)
            elif kind == "callback":
                number, arguments = value
                self._connection.send(_outcome(callbacks[number], *arguments))
            else:
                self.is_busy = False
                return _result(kind, value)
        return None


def warm_up(*modules: str) -> None:
    """Start importing `modules` for the workers to come, and return at once."""
    forkserver.preload([__name__, *filter(forkserver.is_shareable, modules)])


def close_gently(workers: Sequence[Worker]) -> None:
    """Let idle workers exit as any program does, so that files an app left open are written out."""
    ends = [worker._connection.socket for worker in workers]
    deadline = time.monotonic() + _EXIT_SECONDS
    try:
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_WR)
        for end in ends:
            with suppress(OSError):
                end.settimeout(max(deadline - time.monotonic(), 0))
                while end.recv(4096):
                    pass
    finally:
        for worker in workers:
            worker.kill()


spare: list[Worker] = []
"""Idle workers that wait for the next run, with their caches warm."""


def spare_or_new(modules: Sequence[str]) -> Worker:
    with suppress(IndexError):
        while True:
            worker = spare.pop()
            if is_open(worker._connection.socket):
                return worker
            worker.kill()
    return Worker(modules)


@atexit.register
def release() -> None:
    """End the spare workers, and so free the data that they hold."""
    while spare:
        spare.pop().kill()


def _forget() -> None:
    while spare:
        spare.pop()._group.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


@dataclass(frozen=True)
class PortableFunction:
    """A function for another process, with the caller's surroundings. Those that are None stay as they are there."""

    pickled: bytes
    flower_log_level: int | None = None
    folder: Path | None = None
    path: list[str] | None = None
    environment: dict[str, str] | None = None

    def __call__(self, *arguments: Any) -> Any:
        return self.load()(*arguments)

    def load(self) -> Any:
        self.apply_surroundings()
        return pickle.loads(self.pickled)

    def apply_surroundings(self) -> None:
        if self.folder is not None:
            os.chdir(self.folder)
        if self.path is not None:
            sys.path[:] = self.path
            invalidate_caches()
        if self.environment is not None:
            os.environ.clear()
            os.environ.update(self.environment)
        if self.flower_log_level is not None:
            logging.getLogger("flwr").setLevel(self.flower_log_level)


def portable(function: Callable[..., Any], **variables: str) -> PortableFunction:
    """`function` with this process's folder, path and environment. It has one thread, unless `variables` say more."""
    variables = {**environment(), **ONE_THREAD, **variables}
    return PortableFunction(cloudpickle.dumps(function), logs.flower_log_level(), Path.cwd(), list(sys.path), variables)


class _Connection:
    """Pickles straight to and from a private socket, so that large arrays are not copied on the way."""

    def __init__(self, end: socket.socket) -> None:
        with suppress(OSError):  # Linux caps the size, and macOS refuses it.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        end.setblocking(True)
        self.socket = end
        self.write = end.sendall
        self._reader = end.makefile("rb")

    def send(self, value: Any) -> None:
        with _death_detected():
            pickle.dump(value, self, pickle.HIGHEST_PROTOCOL)

    def receive(self) -> Any:
        with _death_detected():
            return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()


@contextmanager
def _death_detected() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, pickle.UnpicklingError):
        raise WorkerDiedError from None


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    try:
        return "returned", function(*arguments)
    except _PASSED_ON as error:
        return "raised", error


def _result(kind: str, value: Any) -> Any:
    if kind == "raised":
        raise value
    return value


# The rest runs in the worker's process.

_caller: _Connection


def serve(descriptor: int) -> None:
    """Answer calls until the caller hangs up."""
    global _caller
    _caller = _Connection(socket.socket(fileno=_private_copy(descriptor)))
    faulthandler.enable()
    # Forked workers would otherwise all draw the same numbers from the global generators.
    np.random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    with compat.server_identity(), suppress(WorkerDiedError):
        while True:
            _answer(*_caller.receive())


def send_descriptors(descriptors: Sequence[int]) -> None:
    """Give the caller at most one open file. It must be the first thing that the function sends."""
    socket.send_fds(_caller.socket, [b"\0"], descriptors)


def _answer(function: Callable[..., Any], callbacks: int, level: int) -> None:
    def call_back(number: int, *arguments: Any) -> Any:
        return _result(*sender.submit(exchange, ("callback", (number, arguments))).result())

    def exchange(request: Any) -> Any:
        _caller.send(request)
        return _caller.receive()

    def forward(record: logging.LogRecord) -> None:
        sender.submit(_caller.send, ("record", record))

    # One thread does the sending, so that neither the function's threads nor Ctrl-C can split a message.
    with ThreadPoolExecutor(1) as sender, logs.forwarded(forward, level):
        try:
            outcome = _outcome(function, *(partial(call_back, number) for number in range(callbacks)))
        except Exception:
            outcome = "raised", WorkerError(traceback.format_exc())
        on_interrupt = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Most calls are too short to pay for a thread.
    _caller.send(outcome)
    signal.signal(signal.SIGINT, on_interrupt)


def _private_copy(descriptor: int) -> int:
    """A copy of the socket's descriptor, such that the socket closes exactly when this process ends.

    The original stays open through the interpreter's shutdown. Children, such as a DataLoader's workers, get neither.
    """
    os.set_inheritable(descriptor, False)
    held = [descriptor, os.dup(descriptor)]

    def let_go() -> None:
        with Path(os.devnull).open() as nothing:
            while held:
                os.dup2(nothing.fileno(), held.pop(), inheritable=False)

    os.register_at_fork(after_in_child=let_go)
    return held[1]
