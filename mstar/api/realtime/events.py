"""The way out of a Realtime session, which its two kinds share."""

import asyncio
import secrets
from collections.abc import Coroutine
from typing import Any

from mstar.api.errors import openai_error_code, openai_error_type
from mstar.api.fields import Json
from mstar.api.sockets import SocketWork, track
from mstar.errors import RequestError


class Outbox:
    def __init__(self, work: SocketWork) -> None:
        # Bounded, so that a slow reader holds up the session rather than fills memory.
        self.queue: asyncio.Queue[Json | Exception | None] = asyncio.Queue(16)
        self.tasks: set[asyncio.Task[None]] = set()
        self.work = work
        self._last_item: str | None = None

    async def send(self, kind: str, **fields: Any) -> None:
        await self.queue.put({"type": kind, "event_id": new_id("event"), **fields})

    def follow(self, item_id: str) -> str | None:
        """Put an item at the end of the conversation, and give the one before it."""
        previous, self._last_item = self._last_item, item_id
        return previous

    def start(self, reply: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """The task ends once its events are out. A fault in it ends the session."""

        async def deliver() -> None:
            try:
                await reply
            except Exception as error:
                await self.queue.put(error)
            await self.queue.join()

        task = track(self.tasks, self.work.start(deliver()))
        # It may be cancelled before it has begun.
        task.add_done_callback(lambda _: reply.close())
        return task


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(12)}"


def message_item(item_id: str, role: str, status: str, content: list[Json]) -> Json:
    fields = {"role": role, "status": status, "content": content}
    return {"id": item_id, "object": "realtime.item", "type": "message", **fields}


def describe_error(error: RequestError) -> Json:
    code = openai_error_code(error) or str(error.status)
    return {"type": openai_error_type(error), "code": code, "message": str(error)}
