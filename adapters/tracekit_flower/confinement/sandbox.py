"""A child process in which an app's code runs, and whose every write, or that of any process below it, is judged."""

import logging
import os
import pickle
import shutil
import signal
import socket
import sqlite3
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import cloudpickle
from threadpoolctl import threadpool_limits

from tracekit.errors import ReplayError, TracekitError
from tracekit_flower.confinement import audit, seccomp
from tracekit_flower.confinement.mirror import MOST_BYTES
from tracekit_flower.confinement.rules import Action, Rules
from tracekit_flower.engines import logs, nursery, workers
from tracekit_flower.engines.briefing import Briefing, brief
from tracekit_flower.engines.lines import BROKEN, Line
from tracekit_flower.engines.processes import ONE_THREAD, usable_cores

T = TypeVar("T")
log = logging.getLogger("tracekit")
UNSEEN = (
    "This system cannot confine a process, so only the writes that Python can see are stopped: its own, and those of "
    "torch.save, h5py and sqlite3. Other C libraries, and programs that the app starts, can still change your files."
)
_DIED = "The app's process died. It crashed, exited, or was killed, as happens when memory runs out."
_BY = "TRACEKIT_CONFINED_BY"
# What either side raises in the other. Anything else is a fault of ours, or of the caller's own callback.
_PASSED_ON = (TracekitError, OSError, KeyboardInterrupt)


class Sandbox:
    """Calls functions in one confined process, which starts with the `modules` imported.

    So do the workers that it starts in turn. Its standard output goes to standard error, and its notes to our logger.
    """

    def __init__(self, rules: Rules, modules: Sequence[str] = ()) -> None:
        self.rules = rules
        self._watcher: seccomp.Watcher | None = None
        self._worker = workers.Worker(modules=[name for name in modules if nursery.is_shareable(name)])
        self._busy = True
        try:
            with self._failing():
                self._start(modules)
        except BaseException:
            self.close()
            raise
        self._busy = False

    @property
    def by_kernel(self) -> bool:
        """Whether every write is judged, and not only those that Python can see."""
        return self._watcher is not None

    def call(self, function: Callable[..., T], *callbacks: Callable[..., Any]) -> T:
        """Return what `function` returns there, or raise what it raises. It is given stand-ins for the `callbacks`."""
        line, self._busy = self._worker.line, True
        with self._failing(), self._passing_signals():
            line.send(partial(_run, cloudpickle.dumps(function), len(callbacks), log.getEffectiveLevel()))
            while True:
                kind, value = line.receive()
                if kind == "note":
                    log.handle(value)
                elif kind == "callback":
                    line.send(_outcome(callbacks[value[0]], *value[1]))
                else:
                    break
        self._busy = False
        result: T = _result(kind, value)
        return result

    def close(self, *, gently: bool = False) -> None:
        """End the process and all that it started. If `gently`, it exits first, and so writes its files out."""
        try:
            if gently and not self._busy:
                workers.dismiss([self._worker])
            else:
                self._worker.kill()
        finally:
            if self._watcher:
                self._watcher.close()

    def _start(self, modules: Sequence[str]) -> None:
        line, temporary = self._worker.line, tempfile.gettempdir()
        briefing = brief(partial(_settle, self.rules, modules), 0)
        assert briefing.environment is not None
        # A server computes on every core, as it would in the caller. Its clients' workers are held to one again.
        cores = str(usable_cores())
        briefing.environment.update({name: os.environ.get(name, cores) for name in ONE_THREAD})
        briefing.environment.update(TMPDIR=str(self.rules.mirror.temporary))
        briefing.environment.setdefault("RAY_TMPDIR", temporary)  # Its sockets need short paths.
        line.send(partial(_enter, briefing))
        self._process = line.receive()
        line.send(seccomp.can_watch(self._process))
        answer, descriptors, _, _ = socket.recv_fds(line.socket, 1, 1)
        if not answer:
            raise EOFError
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            self._watcher = seccomp.Watcher(descriptors[0], self.rules.judge)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except BROKEN:
            raise ReplayError(_DIED) from None

    @contextmanager
    def _passing_signals(self) -> Iterator[None]:
        """Ctrl-C goes to the process, and to us the second time. SIGTERM lets us clean up before we end."""

        endings: list[int] = []

        def interrupt(number: int, frame: FrameType | None) -> None:
            signal.signal(number, signal.default_int_handler)
            os.kill(self._process, number)

        def terminate(number: int, frame: FrameType | None) -> None:
            # An exception from here would be lost if the signal fell into a finalizer.
            endings.append(number)
            self._worker.hang_up()

        usual: dict[int, tuple[Any, Any]] = {
            signal.SIGINT: (signal.default_int_handler, interrupt),
            signal.SIGTERM: (signal.SIG_DFL, terminate),
        }
        in_main = threading.current_thread() is threading.main_thread()
        taken = {number: pair for number, pair in usual.items() if in_main and signal.getsignal(number) is pair[0]}
        try:
            for number, (_, ours) in taken.items():
                signal.signal(number, ours)
            yield
        finally:
            for number, (default, _) in taken.items():
                signal.signal(number, default)
            if endings:
                raise SystemExit(128 + endings[0])


def is_confined() -> bool:
    """Whether this process is in a sandbox, or was started from one."""
    return _BY in os.environ


def keep_to(rules: Rules) -> None:
    """In a process of a sandbox, before the app's code runs: do what the kernel does not."""
    if os.environ[_BY] == "python":
        audit.confine(rules)
    if not hasattr(shutil.rmtree, "__wrapped__"):
        _hide_links(rules)


def _hide_links(rules: Rules) -> None:
    """`rmtree` refuses a link and SQLite goes around one, so what they are given is brought into the mirror first."""
    remove, connect = shutil.rmtree, sqlite3.connect

    @wraps(remove)
    def remove_mirrored(path: Any, *args: Any, **kwargs: Any) -> None:
        folder = Path(os.fsdecode(path)).absolute()
        is_mirrored = kwargs.get("dir_fd") is None and folder.is_relative_to(rules.mirror.top)
        if is_mirrored and not rules.judge(Action.CHANGE, folder) and folder.is_symlink():  # The user allows it.
            path = folder.resolve()
            folder.unlink()
        remove(path, *args, **kwargs)

    @wraps(connect)
    def connect_mirrored(database: Any, *args: Any, **kwargs: Any) -> Any:
        file = Path(os.fsdecode(database)).absolute()
        with suppress(OSError):
            if not file.exists() or file.stat().st_size <= MOST_BYTES:  # A larger one is data, and only read.
                rules.bring_in(Action.WRITE, file)
        return connect(database, *args, **kwargs)

    vars(shutil)["rmtree"] = remove_mirrored
    vars(sqlite3)["connect"] = vars(sqlite3.dbapi2)["connect"] = connect_mirrored


def _enter(briefing: Briefing, line: Line) -> None:
    """The first thing that the new process does, while it has one thread."""
    line.send(os.getpid())
    listener = seccomp.confine() if line.receive() else None
    socket.send_fds(line.socket, [b"\0"], [] if listener is None else [listener])
    if listener is not None:
        os.close(listener)
    briefing.load()("python" if listener is None else "kernel")


def _settle(rules: Rules, modules: Sequence[str], confined_by: str) -> None:
    os.environ[_BY] = confined_by
    os.dup2(2, 1)  # Standard output is for the command's results.
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in modules:
        with suppress(Exception):  # An app that needs the module meets the same error, and reports it.
            import_module(name)
    keep_to(rules)
    nursery.fork_from_here()
    _use_threads()


def _use_threads() -> None:
    """The libraries were imported with one thread each."""
    with suppress(ValueError):
        threadpool_limits(int(os.environ["OPENBLAS_NUM_THREADS"]), "blas")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(int(os.environ[name]) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")))


def _run(pickled: bytes, callbacks: int, level: int, line: Line) -> None:
    def call_back(number: int, *arguments: Any) -> Any:
        return _result(*speaker.submit(exchange, ("callback", (number, arguments))).result())

    def exchange(request: Any) -> Any:
        line.send(request)
        return line.receive()

    def run() -> Any:
        with logs.forwarded(lambda record: speaker.submit(line.send, ("note", record)), level):
            return pickle.loads(pickled)(*(partial(call_back, number) for number in range(callbacks)))

    # One thread does all the talking, so that neither the app's threads nor Ctrl-C can split a message.
    with ThreadPoolExecutor(1) as speaker:
        try:
            outcome = _outcome(run)
        except Exception:
            outcome = "raised", ReplayError(f"The replay failed:\n{traceback.format_exc()}")
        speaker.submit(line.send, outcome).result()


def _outcome(function: Callable[..., Any], *arguments: Any) -> tuple[str, Any]:
    try:
        return "returned", function(*arguments)
    except _PASSED_ON as error:
        return "raised", error


def _result(kind: str, value: Any) -> Any:
    if kind == "raised":
        raise value
    return value
