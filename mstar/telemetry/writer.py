"""Writes to a file descriptor without ever waiting for it."""

import contextlib
import os
import select
import threading
from queue import SimpleQueue

_MAX_BACKLOG = 10_000


class BackgroundWriter:
    """The thread is a daemon and holds no file object's lock, so a full pipe cannot delay exit."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._backlog: SimpleQueue[bytes | threading.Event | None] = SimpleQueue()
        threading.Thread(target=self._run, name="mstar-writer", daemon=True).start()

    def write(self, data: bytes) -> bool:
        """False if the data was dropped, because too much is waiting."""
        if has_room := self._backlog.qsize() < _MAX_BACKLOG:
            self._backlog.put(data)
        return has_room

    def flush(self, timeout: float) -> None:
        self._backlog.put(written := threading.Event())
        written.wait(timeout)

    def close(self) -> None:
        """Closes the descriptor after what is waiting."""
        self._backlog.put(None)

    def _run(self) -> None:
        while (entry := self._backlog.get()) is not None:
            if isinstance(entry, threading.Event):
                entry.set()
                continue
            with contextlib.suppress(OSError):
                self._write_all(entry)
        os.close(self._descriptor)

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:
                # Another process that shares the pipe has made it non-blocking.
                select.select([], [self._descriptor], [])
