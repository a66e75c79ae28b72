"""Linux's seccomp notifications: the kernel holds up each call that could change a file, until a parent has judged it.

That takes no privileges, and covers every thread, C library and sub-process. Unlike a read-only view of the disk, it
tells which path was meant. It guards against accidents, and is no defence against code that means to get around it.
"""

import ctypes
import errno
import os
import platform
import re
import select
import struct
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tracekit_flower.confinement.rules import WRITING_FLAGS, Action, action_of_open


class _PathArgument(NamedTuple):
    """A path that a call names, by the places of its arguments. With no `path`, `folder` is the file's descriptor."""

    action: Action | None
    """None for an open, whose flags follow its path."""
    folder: int | None
    path: int | None


def _plain(action: Action | None, path: int = 0) -> _PathArgument:
    return _PathArgument(action, None, path)


def _at(action: Action | None, folder: int = 0) -> _PathArgument:
    return _PathArgument(action, folder, folder + 1)


_DESCRIPTOR = _PathArgument(Action.CHANGE, 0, None)
# Each call's numbers on x86-64 and on ARM64, which has fewer.
_CALLS: dict[str, tuple[int, int | None, list[_PathArgument]]] = {
    "open": (2, None, [_plain(None)]),
    "openat": (257, 56, [_at(None)]),
    "creat": (85, None, [_plain(Action.OVERWRITE)]),
    "truncate": (76, 45, [_plain(Action.CHANGE)]),
    "unlink": (87, None, [_plain(Action.REMOVE)]),
    "rmdir": (84, None, [_plain(Action.REMOVE)]),
    "unlinkat": (263, 35, [_at(Action.REMOVE)]),
    "rename": (82, None, [_plain(Action.REMOVE), _plain(Action.REPLACE, 1)]),
    "renameat": (264, 38, [_at(Action.REMOVE), _at(Action.REPLACE, 2)]),
    "renameat2": (316, 276, [_at(Action.REMOVE), _at(Action.REPLACE, 2)]),
    "mkdir": (83, None, [_plain(Action.CREATE)]),
    "mkdirat": (258, 34, [_at(Action.CREATE)]),
    "mknod": (133, None, [_plain(Action.CREATE)]),
    "mknodat": (259, 33, [_at(Action.CREATE)]),
    "symlink": (88, None, [_plain(Action.CREATE, 1)]),
    "symlinkat": (266, 36, [_at(Action.CREATE, 1)]),
    "link": (86, None, [_plain(Action.LINK), _plain(Action.CREATE, 1)]),
    "linkat": (265, 37, [_at(Action.LINK), _at(Action.CREATE, 2)]),
    "chmod": (90, None, [_plain(Action.CHANGE)]),
    "fchmod": (91, 52, [_DESCRIPTOR]),
    "fchmodat": (268, 53, [_at(Action.CHANGE)]),
    "chown": (92, None, [_plain(Action.CHANGE)]),
    "lchown": (94, None, [_plain(Action.CHANGE)]),
    "fchown": (93, 55, [_DESCRIPTOR]),
    "fchownat": (260, 54, [_at(Action.CHANGE)]),
    "utime": (132, None, [_plain(Action.CHANGE)]),
    "utimes": (235, None, [_plain(Action.CHANGE)]),
    "futimesat": (261, None, [_at(Action.CHANGE)]),
    "utimensat": (280, 88, [_at(Action.CHANGE)]),
    "setxattr": (188, 5, [_plain(Action.CHANGE)]),
    "lsetxattr": (189, 6, [_plain(Action.CHANGE)]),
    "fsetxattr": (190, 7, [_DESCRIPTOR]),
    "removexattr": (197, 14, [_plain(Action.CHANGE)]),
    "lremovexattr": (198, 15, [_plain(Action.CHANGE)]),
    "fremovexattr": (199, 16, [_DESCRIPTOR]),
}
# These get the answer of an older kernel, so their callers fall back on the ones above: io_uring_setup, openat2,
# and everything from fchmodat2 on.
_MISSING, _FIRST_NEW = (425, 437), 452
# For each processor: its name in the kernel's terms, and the number of the call `seccomp`.
_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _CONTINUE = 38, 1, 4, 8, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_AT_FDCWD, _LONGEST_PATH = -100, 4096
_OWN_OUTPUT = re.compile(r"/dev/std(out|err)|/(dev|proc/self)/fd/[12]")
_OWN_PROCESS = re.compile(r"^/proc/(self|thread-self)(?=/)|^/dev(?=/fd/)")


def can_watch(process: int) -> bool:
    """Whether this system lets us judge the calls of `process`, which takes Linux 5.5 and reading its memory."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return False
    version = tuple(int(part) for part in re.findall(r"\d+", platform.release())[:2])
    try:
        Path(f"/proc/{process}/mem").open("rb").close()
    except OSError:
        return False
    return version >= (5, 5)


def confine() -> int | None:
    """Hold up the calls of this thread, and of all that it starts. Return the descriptor for a `Supervisor`.

    None means that the system refused, as it does where a container's runtime is watching already.
    """
    architecture, call = _MACHINES[platform.machine()]
    program = _filter(architecture)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    libc = ctypes.CDLL(None)
    libc.prctl(*map(ctypes.c_ulong, (_NO_NEW_PRIVILEGES, 1, 0, 0, 0)))
    listener = libc.syscall(*map(ctypes.c_long, (call, _SET_FILTER, _NEW_LISTENER | _KEEP_SPECULATION)), header)
    return listener if listener >= 0 else None


def _filter(architecture: int) -> list[tuple[int, int, int, int]]:
    """The BPF program, as lines of: operation, lines to skip if true, lines to skip if false, operand."""
    allow = (_RETURN, 0, 0, _ALLOW)
    refuse = (_RETURN, 0, 0, _FAIL | errno.ENOSYS)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), refuse]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_NEW), refuse]
    for number in _MISSING:
        program += [(_IF_EQUAL, 0, 1, number), refuse]
    for number, (first, *_) in _calls().items():
        block = [(_RETURN, 0, 0, _NOTIFY)]
        if first.action is None and first.path is not None:  # Opening for reading is not held up.
            flags = 16 + 8 * (first.path + 1)
            block = [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, WRITING_FLAGS), *block, allow]
        program += [(_IF_EQUAL, 0, len(block), number), *block]
    return [*program, allow]


class Supervisor:
    """A thread that answers held-up calls with `judge`. Once it is closed, or if this process dies, they all fail."""

    def __init__(self, listener: int, judge: Callable[[Action, Path], int]) -> None:
        self._listener, self._judge, self._calls = listener, judge, _calls()
        self._stopped, self._stop = os.pipe()
        self._thread = threading.Thread(target=self._watch, name="tracekit-writes", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.write(self._stop, b"\0")
        self._thread.join()
        os.close(self._stop)
        os.close(self._stopped)

    def _watch(self) -> None:
        from fcntl import ioctl

        events = select.poll()
        events.register(self._listener, select.POLLIN)
        events.register(self._stopped, select.POLLIN)
        try:
            while events.poll() == [(self._listener, select.POLLIN)]:
                with suppress(FileNotFoundError, InterruptedError):  # The caller was interrupted or killed meanwhile.
                    notification = bytearray(_NOTIFICATION.size)
                    ioctl(self._listener, _RECEIVE, notification)
                    key, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
                    error = self._verdict(thread, self._calls[number], arguments)
                    response = _RESPONSE.pack(key, 0, -error, 0 if error else _CONTINUE)
                    ioctl(self._listener, _SEND, bytearray(response))
        finally:
            os.close(self._listener)

    def _verdict(self, thread: int, named: list[_PathArgument], arguments: list[int]) -> int:
        """The error number with which a call is to fail, or 0."""
        try:
            for action, folder, place in named:
                text = _read_text(thread, arguments[place]) if place is not None else ""
                if action in (None, Action.OVERWRITE) and _OWN_OUTPUT.fullmatch(text):
                    continue
                descriptor = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
                path = _absolute(thread, descriptor, text)
                if action is None and place is not None:
                    action = action_of_open(path, arguments[place + 1])
                if action and (error := self._judge(action, path)):
                    return error
        except OSError as error:
            return error.errno or errno.EACCES
        return 0


def _calls() -> dict[int, list[_PathArgument]]:
    """This processor's calls by their numbers."""
    on_arm = platform.machine() == "aarch64"
    numbered = {(arm if on_arm else x86): named for x86, arm, named in _CALLS.values()}
    return {number: named for number, named in numbered.items() if number is not None}


def _read_text(thread: int, address: int) -> str:
    if not address:
        return ""
    memory = os.open(f"/proc/{thread}/mem", os.O_RDONLY)
    try:
        return os.fsdecode(os.pread(memory, _LONGEST_PATH, address).partition(b"\0")[0])
    finally:
        os.close(memory)


def _absolute(thread: int, descriptor: int, text: str) -> Path:
    """What `text` names for that thread, as a path that names the same for us."""
    if text.startswith("/"):
        return Path(_OWN_PROCESS.sub(f"/proc/{thread}", text))
    return Path(f"/proc/{thread}", "cwd" if descriptor == _AT_FDCWD else f"fd/{descriptor}", text)
