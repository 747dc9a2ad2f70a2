"""Keeps what clients send within `upload_memory_mb`. What has no room waits on disk."""

import asyncio
import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mstar.engine import Engine
from mstar.engine.inputs.budget import Budget, Reservation
from mstar.errors import RequestError

# A smaller body or message is not counted, and never waits.
FREE_BYTES = 64 << 10
_BLOCK_BYTES = 1 << 20
_MIN_DISK_BYTES, _DISK_PER_MEMORY = 1 << 30, 16
# While JSON is read, a file in it exists as the body, as text, and twice decoded.
_JSON_COPIES = 4
# Recordings are far larger than other input.
_RECORDING_PATHS = ("/v1/audio/transcriptions", "/v1/audio/translations")
_RECORDING_BYTES = 512 << 20


class Uploads:
    def __init__(self, engine: Engine, folder: Path | None) -> None:
        self.folder, self.timeout, self.memory = folder, engine.timeout, engine.upload_memory
        self.disk = Budget(max(_MIN_DISK_BYTES, _DISK_PER_MEMORY * self.memory.total))
        # A slow disk must not take the threads that encode replies.
        self.threads = ThreadPoolExecutor(8, "mstar-upload")


class Upload:
    """One body or message. Its memory stays reserved until it is closed."""

    def __init__(self, uploads: Uploads) -> None:
        self._uploads = uploads
        self.memory, self._disk = Reservation(uploads.memory), Reservation(uploads.disk)
        self._pieces: deque[bytes] = deque()
        self._file: IO[bytes] | None = None
        self.size = self.in_memory = 0

    @property
    def is_on_disk(self) -> bool:
        return self._file is not None

    def add(self, data: bytes) -> bool:
        """False if there is no room for it, and the caller must `spill`."""
        self._pieces.append(data)
        self.size += len(data)
        self.in_memory += len(data)
        return self.in_memory <= FREE_BYTES or self.memory.resize(self.in_memory)

    def spill(self) -> None:
        with self._spilling() as file:
            file.writelines(self._pieces)

    async def spill_in_thread(self) -> None:
        with self._spilling() as file:
            await asyncio.wrap_future(self._uploads.threads.submit(file.writelines, self._pieces))

    async def reserve(self, size: int) -> None:
        """Waits on disk until there is room."""
        if self.memory.resize(size):
            return
        if self._pieces:
            await self.spill_in_thread()
        self.memory.release()
        try:
            await asyncio.wait_for(self.memory.wait_for(size), self._uploads.timeout)
        except TimeoutError:
            raise _no_room("in memory (upload_memory_mb)") from None

    async def read(self, most: int = _BLOCK_BYTES) -> bytes:
        """The next part, once all has arrived. It is empty at the end."""
        if self._file:
            if self._disk.size:
                self._disk.release()
                self._file.seek(0)
            if data := await asyncio.wrap_future(
                self._uploads.threads.submit(self._file.read, most)
            ):
                return data
            self._close_file()
        data, self.in_memory = b"".join(self._pieces), 0
        self._pieces.clear()
        return data

    def close(self) -> None:
        self._pieces.clear()
        self.memory.release()
        self._disk.release()
        self._close_file()

    def _close_file(self) -> None:
        if file := self._file:
            self._file = None
            # Deleting a large file can take seconds on a busy disk.
            # A full disk fails the last write again, and that error stays in the unread future.
            self._uploads.threads.submit(file.close)

    @contextlib.contextmanager
    def _spilling(self) -> Iterator[IO[bytes]]:
        if not self._disk.resize(self.size):
            raise _no_room("in memory or on disk")
        try:
            if not self._file:
                self._file = tempfile.TemporaryFile(dir=self._uploads.folder)  # noqa: SIM115
            yield self._file
            self._file.flush()
        except OSError as error:
            raise RequestError(f"the upload cannot be stored: {error.strerror}", 503) from None
        self._pieces.clear()
        self.in_memory = 0
        self.memory.release()


def _no_room(where: str) -> RequestError:
    return RequestError(f"other uploads leave no room {where}; retry later", 503)


class AdmitBodies:
    """A route gets a body once all of it has arrived, so a slow client holds little memory."""

    def __init__(self, app: ASGIApp, uploads: Uploads, max_bytes: int) -> None:
        self._app, self._uploads, self._max_bytes = app, uploads, max_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        limit = max(self._max_bytes, _RECORDING_BYTES if scope["path"] in _RECORDING_PATHS else 0)
        with contextlib.closing(_Body(self._uploads, scope, receive, limit)) as body:
            await self._app(scope, body.receive, send)


class _Body(Upload):
    def __init__(self, uploads: Uploads, scope: Scope, receive: Receive, limit: int) -> None:
        super().__init__(uploads)
        self._headers, self._receive, self._limit = Headers(scope=scope), receive, limit
        self._has_arrived = self._is_read = False

    async def receive(self) -> Message:
        if self._is_read:
            # The route has parsed the body, and now only watches for a disconnect.
            self.memory.resize(min(self.size, self.memory.size))
            return await self._receive()
        if not self._has_arrived:
            if not (await self._gather() and await self._admit()):
                return {"type": "http.disconnect"}
            self._has_arrived = True
        data = await self.read()
        self._is_read = not self.is_on_disk
        return {"type": "http.request", "body": data, "more_body": not self._is_read}

    async def _gather(self) -> bool:
        """False if the client has left."""
        self._check_size(int(self._headers.get("content-length", 0)))
        memory = self._uploads.memory
        while (message := await self._receive())["type"] == "http.request":
            self._check_size(self.size + len(message.get("body", b"")))
            has_room = self.add(message.pop("body", b""))
            if not message.get("more_body"):
                return True
            # Bodies that are still arriving must leave room for any that has arrived.
            is_crowded = not has_room or memory.used > memory.total // 4
            if self.in_memory > (FREE_BYTES if is_crowded else _BLOCK_BYTES):
                await self.spill_in_thread()
        return False

    def _check_size(self, size: int) -> None:
        if size > self._limit:
            shown = f"{self._limit / 2**20:g} MiB"
            raise RequestError(f"the body is over the limit of {shown} (MSTAR_MAX_BODY_MB)", 413)

    async def _admit(self) -> bool:
        if self.size <= FREE_BYTES:
            return True
        is_form = self._headers.get("content-type", "").lower().startswith("multipart/")
        if self.memory.resize(size := self.size * (1 if is_form else _JSON_COPIES)):
            return True
        waiting = asyncio.ensure_future(self.reserve(size))
        leaving = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait((waiting, leaving), return_when=asyncio.FIRST_COMPLETED)
            if waiting.done():
                waiting.result()
            return waiting.done()
        finally:
            waiting.cancel()
            leaving.cancel()
