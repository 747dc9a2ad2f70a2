"""A request from its submission until its client has the whole reply, or will get no more of it."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from mstar.engine.outputs.buffer import OutputBuffer
from mstar.engine.run import Run
from mstar.errors import Aborted, RequestError

# What all the clients that have stopped reading may leave unread, and when they count as such.
MAX_STALLED_BYTES, STALL_SECONDS = 512 << 20, 4

T = TypeVar("T")


class Delivery:
    """The timeout and the place in the queue last as long as this, which outlasts the run."""

    def __init__(self, run: Run, buffer: OutputBuffer | None) -> None:
        self.run = run
        self.buffer = buffer
        # Set at the close, also after a whole reply.
        self.error: RequestError | None = None
        self.on_close: list[Callable[[RequestError], object]] = []
        self.was_read = True
        self._timer: asyncio.TimerHandle | None = None

    def expire_after(self, seconds: float, reason: str) -> None:
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(seconds, self.close, RequestError(reason, 504))

    def close(self, error: RequestError | None = None) -> None:
        """Aborts the run if it still goes on, and frees what is unread."""
        if self.error:
            return
        error = self.error = self.run.error or error or Aborted()
        self.run.end(error)
        self.run.discard_output()
        if self.buffer:
            self.buffer.discard()
        if self._timer:
            self._timer.cancel()
        while self.on_close:
            self.on_close.pop()(error)

    def stalled_bytes(self) -> int:
        """What waits for a client that has left output unread since the last call."""
        size = self.run.unread_bytes() + (self.buffer.bytes if self.buffer else 0)
        is_stalled, self.was_read = not self.was_read, not size
        return size if is_stalled else 0


def past_stalled_limit(sizes: Mapping[T, int]) -> Iterator[T]:
    """The largest of the stalled readers, until the others fit."""
    total = sum(sizes.values())
    if total > MAX_STALLED_BYTES:
        for reader in sorted(sizes, key=sizes.__getitem__, reverse=True):
            yield reader
            if (total := total - sizes[reader]) <= MAX_STALLED_BYTES:
                return


async def drop_stalled_readers(deliveries: Callable[[], list[Delivery]]) -> None:
    reason = "too much of the reply was left unread; read it as it comes"
    while True:
        await asyncio.sleep(STALL_SECONDS)
        sizes = {delivery: delivery.stalled_bytes() for delivery in deliveries()}
        for delivery in past_stalled_limit(sizes):
            delivery.close(RequestError(reason, 429))
