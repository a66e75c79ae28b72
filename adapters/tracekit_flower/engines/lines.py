"""Python values over a private socket between two of our own processes."""

import pickle
import socket
from contextlib import suppress
from typing import Any

BROKEN = (OSError, EOFError, pickle.UnpicklingError)
_BUFFER_BYTES = 1 << 22


class Line:
    """Pickles straight to and from the socket, so that large arrays are not copied on the way."""

    def __init__(self, end: socket.socket) -> None:
        with suppress(OSError):  # Linux caps the size, and macOS refuses it.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        end.setblocking(True)
        self.socket = end
        self._reader = end.makefile("rb")

    def write(self, data: bytes) -> None:
        self.socket.sendall(data)

    def send(self, value: Any) -> None:
        pickle.dump(value, self, pickle.HIGHEST_PROTOCOL)

    def receive(self) -> Any:
        return pickle.load(self._reader)

    def close(self) -> None:
        self._reader.close()
        self.socket.close()
