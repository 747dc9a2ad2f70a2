"""A buffer as a file, for decoders that read through callbacks."""

import io
from typing import Any


class BufferFile(io.RawIOBase):
    """Makes no copy. No seek raises, since an error in a callback from C prints a traceback."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data, self._position = memoryview(data), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, len(self._data))[whence]
        if not 0 <= position < 2**62:
            return -1
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        piece = self._data[self._position : self._position + len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)
