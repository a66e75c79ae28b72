"""A child process in which an app's code runs, and whose every write, or that of any process below it, is judged."""

import os
import shutil
import signal
import sqlite3
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import cloudpickle
from threadpoolctl import threadpool_limits

from tracekit.errors import ReplayError
from tracekit_flower.confinement import audit, seccomp
from tracekit_flower.confinement.mirror import MOST_BYTES
from tracekit_flower.confinement.rules import Action, Rules
from tracekit_flower.engines import forkserver, workers
from tracekit_flower.engines.processes import ONE_THREAD, usable_cores

T = TypeVar("T")
UNSEEN = (
    "This system cannot confine a process, so only the writes that Python can see are stopped: its own, and those of "
    "torch.save, h5py and sqlite3. Other C libraries, and programs that the app starts, can still change your files."
)
_DIED = "The app's process died. It crashed, exited, or was killed, as happens when memory runs out."
_BY = "TRACEKIT_CONFINED_BY"


class Sandbox:
    """Calls functions in one confined process, which starts with the `modules` imported.

    So do the workers that it starts in turn. Its standard output goes to standard error, and its notes to our logger.
    """

    def __init__(self, rules: Rules, modules: Sequence[str] = ()) -> None:
        self.rules = rules
        self._supervisor: seccomp.Supervisor | None = None
        self._worker = workers.Worker([name for name in modules if forkserver.is_shareable(name)])
        try:
            with _failures_explained():
                self._start(modules)
        except BaseException:
            self.close()
            raise

    @property
    def by_kernel(self) -> bool:
        """Whether every write is judged, and not only those that Python can see."""
        return self._supervisor is not None

    def call(self, function: Callable[..., T], *callbacks: Callable[..., Any]) -> T:
        """Return what `function` returns there, or raise what it raises. It is given stand-ins for the `callbacks`."""
        with _failures_explained(), self._passing_signals():
            result: T = self._worker.call(workers.PortableFunction(cloudpickle.dumps(function)), *callbacks)
        return result

    def close(self, *, gently: bool = False) -> None:
        """End the process and all that it started. If `gently`, it exits first, and so writes its files out."""
        try:
            if gently and not self._worker.is_busy:
                workers.close_gently([self._worker])
            else:
                self._worker.kill()
        finally:
            if self._supervisor:
                self._supervisor.close()

    def _start(self, modules: Sequence[str]) -> None:
        # A server computes on every core, as it would in the caller. Its clients' workers are held to one again.
        cores = str(usable_cores())
        variables = {name: os.environ.get(name, cores) for name in ONE_THREAD}
        variables["TMPDIR"] = str(self.rules.mirror.temporary)
        variables["RAY_TMPDIR"] = os.environ.get("RAY_TMPDIR", tempfile.gettempdir())  # Its sockets need short paths.
        prepare = workers.portable(partial(_prepare, self.rules, modules), **variables)
        self._process = self._worker.call(os.getpid)
        self._worker.start(partial(_enter, seccomp.can_watch(self._process), prepare))
        if descriptors := self._worker.receive_descriptors():
            os.set_inheritable(descriptors[0], False)
            self._supervisor = seccomp.Supervisor(descriptors[0], self.rules.judge)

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

        try:
            with (
                _handled(signal.SIGINT, signal.default_int_handler, interrupt),
                _handled(signal.SIGTERM, signal.SIG_DFL, terminate),
            ):
                yield
        finally:
            if endings:
                raise SystemExit(128 + endings[0])


@contextmanager
def _handled(number: int, usual: Any, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """Handle a signal for the length of the block, unless the program has replaced the `usual` handler itself."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(number) is not usual:
        yield
        return
    try:
        signal.signal(number, handler)
        yield
    finally:
        signal.signal(number, usual)


@contextmanager
def _failures_explained() -> Iterator[None]:
    try:
        yield
    except workers.WorkerDiedError:
        raise ReplayError(_DIED) from None
    except workers.WorkerError as error:
        raise ReplayError(f"The replay failed:\n{error}") from None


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


def _enter(can_watch: bool, prepare: Callable[[str], None]) -> None:
    """Confine the new process, while it has one thread, and give the caller the descriptor that its writes come to."""
    listener = seccomp.confine() if can_watch else None
    workers.send_descriptors([] if listener is None else [listener])
    if listener is not None:
        os.close(listener)
    prepare("python" if listener is None else "kernel")


def _prepare(rules: Rules, modules: Sequence[str], confined_by: str) -> None:
    os.environ[_BY] = confined_by
    os.dup2(2, 1)  # Standard output is for the command's results.
    tempfile.tempdir = None
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name in modules:
        with suppress(Exception):  # An app that needs the module meets the same error, and reports it.
            import_module(name)
    keep_to(rules)
    forkserver.start_from_here()
    _use_threads()


def _use_threads() -> None:
    """The libraries were imported with one thread each."""
    with suppress(ValueError):
        threadpool_limits(int(os.environ["OPENBLAS_NUM_THREADS"]), "blas")
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(min(int(os.environ[name]) for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS")))
