"""A guard for HDF5's heaps of variable-length strings, which plain h5py writes and which have no checksum."""

import io
import re
import struct
from typing import Any

_SIGNATURE = b"GCOL\x01"
_HEADER = struct.Struct("<H6xQ")


class HeapGuard(io.RawIOBase):
    """A file that looks over each heap as HDF5 reads it. One damaged size there sends HDF5 into an endless loop."""

    def __init__(self, file: Any) -> None:
        self._file, self._size = file, file.seek(0, io.SEEK_END)
        self._spans: list[tuple[int, int]] = []

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        start, count = self._file.tell(), self._file.readinto(buffer)
        self._spans.append((start, count))
        if bytes(memoryview(buffer)[: len(_SIGNATURE)]) == _SIGNATURE:
            self._require_sound_heap(start)
            self._file.seek(start + count)
        return count

    def claimed_length(self, name: str) -> int:
        """The length that an open variable-length attribute claims, which HDF5 allocates before it looks at the heap.

        The library has no call for it, so it is taken from the attribute's message among the bytes read so far.
        """
        message = re.compile(rb"(?:(\x01).|\x02.|\x03.)(..)(..)(..).?(%s)\0" % name.encode(), re.DOTALL)
        longest = 0
        for start, count in self._spans:
            self._file.seek(start)
            block = self._file.read(count + 256)
            for match in message.finditer(block):
                # The name, the type and the shape come before the value. Version 1 pads each to 8 bytes.
                sizes = [int.from_bytes(size, "little") for size in match.group(2, 3, 4)]
                value = match.start(5) + sum(size + -size % 8 if match[1] else size for size in sizes)
                if sizes[0] == len(name) + 1:
                    longest = max(longest, int.from_bytes(block[value : value + 4], "little"))
        return longest

    def _require_sound_heap(self, start: int) -> None:
        self._file.seek(start)
        size = _HEADER.unpack(self._file.read(_HEADER.size))[1]
        if start + size > self._size:
            raise ValueError("a heap of strings is larger than the file")
        self._file.seek(start)
        heap, position = self._file.read(size), _HEADER.size
        while position + _HEADER.size <= size:
            index, length = _HEADER.unpack_from(heap, position)
            # Object 0 is the free space, whose size includes its header. The others are padded to 8 bytes.
            step = _HEADER.size + (length + 7) // 8 * 8 if index else length
            position += step
            if step < _HEADER.size or position > size:
                raise ValueError("a heap of strings has a wrong size")
