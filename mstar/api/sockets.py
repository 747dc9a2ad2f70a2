"""The replies in progress on a frontend's sockets."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from mstar.errors import RequestError


class SocketWork:
    """Lets a server finish them before it stops. uvicorn closes a socket without waiting."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_closing = False

    def admit(self) -> None:
        if self._is_closing:
            raise RequestError("the server is shutting down", 503)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return track(self._tasks, asyncio.create_task(work))

    async def finish(self, seconds: float) -> None:
        self._is_closing = True
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=seconds)


def track(tasks: set[asyncio.Task[None]], task: asyncio.Task[None]) -> asyncio.Task[None]:
    """Keeps the task in the set until it is done."""
    tasks.add(task)
    task.add_done_callback(tasks.discard)
    return task
