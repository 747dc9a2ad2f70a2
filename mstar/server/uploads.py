"""Keeps what clients send within `upload_memory_mb`. What has no room waits on disk."""

import asyncio
import contextlib
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TypeVar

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

T = TypeVar("T")
U = TypeVar("U")


class Uploads:
    def __init__(self, engine: Engine, folder: Path | None) -> None:
        self.folder, self.timeout, self.memory = folder, engine.timeout, engine.upload_memory
        self.disk = Budget(max(_MIN_DISK_BYTES, _DISK_PER_MEMORY * self.memory.total))
        # A slow disk must not take the threads that encode replies.
        self.threads = ThreadPoolExecutor(8, "mstar-upload")

    def in_thread(self, function: Callable[[T], U], argument: T) -> asyncio.Future[U]:
        return asyncio.wrap_future(self.threads.submit(function, argument))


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
        return self.memory.resize(self.in_memory)

    def spill(self) -> None:
        with self._spilling() as file:
            file.writelines(self._pieces)

    async def spill_in_thread(self) -> None:
        with self._spilling() as file:
            await self._uploads.in_thread(file.writelines, self._pieces)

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
            if data := await self._uploads.in_thread(self._file.read, most):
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
            self._uploads.threads.submit(_close, file)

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


def _close(file: IO[bytes]) -> None:
    # A full disk fails the last write here, again.
    with contextlib.suppress(OSError):
        file.close()


def _no_room(where: str) -> RequestError:
    return RequestError(f"other uploads leave no room {where}; retry later", 503)


class AdmitBodies:
    """A route gets a body once all of it has arrived, so a slow client holds little memory."""

    def __init__(self, app: ASGIApp, uploads: Uploads) -> None:
        self._app = app
        self._uploads = uploads

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        with contextlib.closing(_Body(self._uploads, scope, receive)) as body:
            await self._app(scope, body.receive, send)


class _Body:
    def __init__(self, uploads: Uploads, scope: Scope, receive: Receive) -> None:
        self._uploads, self._scope, self._receive = uploads, scope, receive
        self._upload: Upload | None = None
        self._is_read = False

    async def receive(self) -> Message:
        if self._is_read:
            if self._upload:
                # The route has parsed the body, and now only watches for a disconnect.
                self._upload.memory.resize(self._upload.size)
            return await self._receive()
        if not self._upload:
            message = await self._receive()
            if not message.get("more_body") and len(message.get("body", b"")) <= FREE_BYTES:
                self._is_read = True
                return message
            self._upload = Upload(self._uploads)
            if not (await self._gather(self._upload, message) and await self._admit(self._upload)):
                return {"type": "http.disconnect"}
        data = await self._upload.read()
        self._is_read = not self._upload.is_on_disk
        return {"type": "http.request", "body": data, "more_body": not self._is_read}

    def close(self) -> None:
        if self._upload:
            self._upload.close()

    async def _gather(self, upload: Upload, message: Message) -> bool:
        """False if the client has left."""
        memory = self._uploads.memory
        while message["type"] == "http.request":
            has_room = upload.add(message.pop("body", b""))
            if not message.get("more_body"):
                return True
            # Bodies that are still arriving must leave room for any that has arrived.
            is_crowded = not has_room or memory.used > memory.total // 4
            if upload.in_memory > (FREE_BYTES if is_crowded else _BLOCK_BYTES):
                await upload.spill_in_thread()
            message = await self._receive()
        return False

    async def _admit(self, upload: Upload) -> bool:
        kind = Headers(scope=self._scope).get("content-type", "").lower()
        size = upload.size * (1 if kind.startswith("multipart/") else _JSON_COPIES)
        if upload.size <= FREE_BYTES or upload.memory.resize(size):
            return True
        waiting = asyncio.ensure_future(upload.reserve(size))
        leaving = asyncio.ensure_future(self._receive())
        try:
            await asyncio.wait((waiting, leaving), return_when=asyncio.FIRST_COMPLETED)
            if waiting.done():
                waiting.result()
            return waiting.done()
        finally:
            waiting.cancel()
            leaving.cancel()
