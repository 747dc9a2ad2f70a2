"""Bounds the output that waits for a live call's client, since a call has no length limit."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator

from mstar.engine.outputs.processor import OutputProcessor
from mstar.engine.run import Run
from mstar.errors import RequestError
from mstar.protocol import Chunk

# With this much unread, input waits for the reader. With the second, the call ends.
SLOWING_BYTES, MAX_BYTES = 4 * 2**20, 32 * 2**20
# A client may send everything before it reads, so input does not wait for one that has stopped.
_PATIENCE_SECONDS = 2
_BYTES_PER_CHUNK = 256


class OutputBuffer:
    """Reads the reply as it comes, and stands in for it."""

    def __init__(self, run: Run, reply: OutputProcessor) -> None:
        self._run = run
        self._unread: deque[Chunk] = deque()
        self.bytes = 0
        self._changed, self._was_read = asyncio.Event(), asyncio.Event()
        self._filling = asyncio.create_task(self._fill(reply))
        self._filling.add_done_callback(lambda _: self._changed.set())

    async def chunks(self) -> AsyncGenerator[Chunk]:
        while self._unread or not self._filling.done():
            if self._unread:
                self.bytes -= _size(self._unread[0])
                self._was_read.set()
                yield self._unread.popleft()
            else:
                self._changed.clear()
                await self._changed.wait()
        if error := self._filling.result():
            raise error

    async def wait_for_reader(self) -> None:
        while self.bytes > SLOWING_BYTES and self._was_read.is_set():
            self._was_read.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._was_read.wait(), _PATIENCE_SECONDS)

    def discard(self) -> None:
        self._unread.clear()
        self.bytes = 0

    async def _fill(self, reply: OutputProcessor) -> RequestError | None:
        try:
            async with contextlib.aclosing(reply.chunks()) as chunks:
                async for chunk in chunks:
                    if self.bytes > MAX_BYTES:
                        reason = f"over {MAX_BYTES / 2**20:g} MiB of the reply is unread"
                        overflow = RequestError(f"{reason}; read it while sending", 429)
                        self._run.end(overflow)
                        self._run.discard_output()
                        self.discard()
                        return overflow
                    self._unread.append(chunk)
                    self.bytes += _size(chunk)
                    self._changed.set()
        except RequestError as error:
            return error
        return None


def _size(chunk: Chunk) -> int:
    return len(chunk.data) + _BYTES_PER_CHUNK
