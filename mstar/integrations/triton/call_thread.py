"""Makes the calls into Triton, each of which waits for the server, away from the engine's loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_Call = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class CallThread:
    """Calls run in order. Those of one turn of the loop, such as a step's, share one trip."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "mstar-triton-calls")
        self._calls: list[_Call] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if not self._calls:
            loop.call_soon(self._flush, loop)
        self._calls.append((future := loop.create_future(), function, arguments))
        return future

    def _flush(self, loop: asyncio.AbstractEventLoop) -> None:
        calls, self._calls = self._calls, []
        self._thread.submit(_run, loop, calls)


def _run(loop: asyncio.AbstractEventLoop, calls: list[_Call]) -> None:
    outcomes: list[Any] = []
    for _, function, arguments in calls:
        try:
            outcomes.append(function(*arguments))
        except Exception as error:
            outcomes.append(error)
    loop.call_soon_threadsafe(_resolve, calls, outcomes)


def _resolve(calls: list[_Call], outcomes: list[Any]) -> None:
    for (future, _, _), outcome in zip(calls, outcomes, strict=True):
        if not future.cancelled():
            (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
