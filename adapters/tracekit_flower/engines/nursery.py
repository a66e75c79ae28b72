"""New Python processes in milliseconds: each is forked from one that has done the slow imports and nothing else.

Forking the caller is not safe (its threads, locks, open files and GPU state), and multiprocessing's own ways run the
user's main script again. This module is cheap to import, so the nursery can load while the caller does.
"""

import atexit
import gc
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module

from tracekit_flower.engines.processes import ONE_THREAD, ProcessGroup, environment

# Slow to import, and known to start no threads and to touch no GPU in doing so. PyTorch's optimizers load the last.
_SHAREABLE = ("torch", "torchvision", "torch._dynamo")
_REQUEST_BYTES = 1024


class _Nursery:
    def __init__(self, forked: bool = False) -> None:
        self.group = ProcessGroup()
        self.socket, theirs = socket.socketpair()
        if forked and os.fork() == 0:
            self.socket.close()
            self.group.disown()
            main(theirs.detach())
            sys.exit()
        # With NVML, asking whether there is a GPU does not spoil it for forked processes.
        variables = {**environment(), **ONE_THREAD, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with theirs:
            if not forked:
                command = [sys.executable, "-P", "-c", f"from {__name__} import main; main({theirs.fileno()})"]
                self.group.start(command, cwd="/", env=variables, pass_fds=[theirs.fileno()])

    def alive(self) -> bool:
        """It never writes to us, so anything to read is the end of its line."""
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT))
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def close(self) -> None:
        self.socket.close()
        self.group.close()


_lock = threading.Lock()
_running: list[_Nursery] = []


def warm_up(*modules: str) -> None:
    """Start importing `modules` for the workers to come, and return at once."""
    _request(filter(is_shareable, modules), None, [])


def fork_from_here() -> None:
    """Have later workers start as copies of this one, which must itself be new: it has done nothing but import."""
    if sys.platform == "linux":
        _running.append(_Nursery(forked=True))


def is_shareable(module: str) -> bool:
    """Whether `module` may be imported once, for every worker to come."""
    return module in _SHAREABLE or module.startswith("tracekit")


def shareable() -> list[str]:
    """The slow imports that the caller has made, and that its clients will probably make too."""
    return [name for name in _SHAREABLE if name in sys.modules]


def fork(group: ProcessGroup, modules: Iterable[str]) -> socket.socket:
    """Start a worker in `group`, and return the line to it without waiting. If it cannot start, the line closes."""
    ours, theirs = socket.socketpair()
    with theirs:
        _request(modules, group.id, [theirs.fileno(), 1, 2])
    return ours


def _request(modules: Iterable[str], group: int | None, descriptors: list[int]) -> None:
    # Apple's system libraries do not survive a fork, so there each worker imports for itself.
    imports = ["tracekit_flower.engines.serving", *modules] if sys.platform == "linux" else []
    request = json.dumps([imports, group]).encode().ljust(_REQUEST_BYTES)
    with _lock:
        if _running and not _running[0].alive():
            _running.pop().close()
        if not _running:
            _running.append(_Nursery())
        if descriptors:
            socket.send_fds(_running[0].socket, [request], descriptors)
        else:
            _running[0].socket.sendall(request)


@atexit.register
def _close() -> None:
    while _running:
        _running.pop().close()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    while _running:
        _running.pop().group.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def main(descriptor: int) -> None:
    """The nursery's own process. Only its children get past the loop."""
    with socket.socket(fileno=descriptor) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, _REQUEST_BYTES, 3)
            if not request:
                os._exit(0)
            imports, group = json.loads(request)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for name in imports:
                with suppress(Exception):  # A worker that needs the module meets the same error, and reports it.
                    import_module(name)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
            gc.freeze()  # The children's collectors then leave the shared pages alone.
            if group is not None and os.fork() == 0:
                break
            for received in descriptors:
                os.close(received)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        os.setpgid(0, group)
    except PermissionError:  # The run ended while the imports were loading.
        os._exit(0)
    line, *outputs = descriptors
    for number, output in enumerate(outputs, start=1):
        os.dup2(output, number)
        os.close(output)
    import_module("tracekit_flower.engines.serving").serve(line)
