"""The fork server: new Python processes in milliseconds, each forked from one that has only done the slow imports.

Forking the caller is not safe (its threads, locks, open files and GPU state), and multiprocessing's own ways run the
user's main script again. This module is cheap to import, so the fork server can load while the caller does.
"""

import atexit
import gc
import json
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module

from tracekit_flower.engines.processes import ONE_THREAD, ProcessGroup, environment, is_open

# Slow to import, and known to start no threads and to touch no GPU in doing so. PyTorch's optimizers load the last.
_SHAREABLE = ("torch", "torchvision", "torch._dynamo")
_REQUEST_BYTES = 1024

_lock = threading.Lock()
_running: list[tuple[ProcessGroup, socket.socket]] = []  # This process's fork server, once it has one.


def fork(entry: str, modules: Sequence[str], group: ProcessGroup) -> socket.socket:
    """Start a process in `group` that has imported `modules`, and runs `serve(descriptor)` of the module `entry`.

    Returns the other end of that descriptor's socket, without waiting. If the process cannot start, the socket closes.
    """
    ours, theirs = socket.socketpair()
    with theirs:
        _request([entry, *modules], (entry, group.id), [theirs.fileno(), 1, 2])
    return ours


def preload(modules: Sequence[str]) -> None:
    """Start importing `modules` for the processes to come, and return at once."""
    _request(modules, None, [])


def is_shareable(module: str) -> bool:
    """Whether `module` may be imported once, for every process to come."""
    return module in _SHAREABLE or module.startswith("tracekit")


def slow_imports() -> list[str]:
    """The slow imports that this process has made, and that its clients will probably make too."""
    return [name for name in _SHAREABLE if name in sys.modules]


def start_from_here() -> None:
    """Make the fork server a copy of this process, which must itself be new: it has done nothing but import."""
    if sys.platform != "linux":
        return
    group = ProcessGroup()
    ours, theirs = socket.socketpair()
    if os.fork() == 0:
        ours.close()
        group.disown()
        try:
            main(theirs.detach())
        except (Exception, KeyboardInterrupt):  # The copy must not go on with what this process was doing.
            traceback.print_exc()
        sys.exit()
    theirs.close()
    _running.append((group, ours))


def _start() -> None:
    group = ProcessGroup()
    ours, theirs = socket.socketpair()
    # With NVML, asking whether there is a GPU does not spoil it for forked processes.
    variables = {**environment(), **ONE_THREAD, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with theirs:
        command = [sys.executable, "-P", "-c", f"from {__name__} import main; main({theirs.fileno()})"]
        group.start(command, cwd="/", env=variables, pass_fds=[theirs.fileno()])
    _running.append((group, ours))


def _request(modules: Sequence[str], child: tuple[str, int] | None, descriptors: list[int]) -> None:
    # Apple's system libraries do not survive a fork, so there each process imports for itself.
    imports = modules if sys.platform == "linux" else []
    request = json.dumps([imports, child]).encode().ljust(_REQUEST_BYTES)
    with _lock:
        if not any(is_open(requests) for _, requests in _running):
            _stop()
            _start()
        [(_, requests)] = _running
        if descriptors:
            socket.send_fds(requests, [request], descriptors)
        else:
            requests.sendall(request)


@atexit.register
def _stop() -> None:
    while _running:
        group, requests = _running.pop()
        requests.close()
        group.close()


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    while _running:
        group, _ = _running.pop()
        group.disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


def main(descriptor: int) -> None:
    """The fork server's own process. Only its children get past the loop."""
    with socket.socket(fileno=descriptor) as requests:
        while True:
            request, descriptors, _, _ = socket.recv_fds(requests, _REQUEST_BYTES, 3)
            if not request:
                os._exit(0)
            imports, child = json.loads(request)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for name in imports:
                with suppress(Exception):  # A child that needs the module meets the same error, and reports it.
                    import_module(name)
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Leaves no zombies.
            gc.freeze()  # The children's collectors then leave the shared pages alone.
            if child and os.fork() == 0:
                break
            for received in descriptors:
                os.close(received)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    entry, group = child
    try:
        os.setpgid(0, group)
    except PermissionError:  # The run ended while the imports were loading.
        os._exit(0)
    connection, *outputs = descriptors
    for number, output in enumerate(outputs, start=1):
        os.dup2(output, number)
        os.close(output)
    import_module(entry).serve(connection)
