"""Makes the calls into Triton, each of which waits for the server, away from the engine's loop."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_Errand = tuple[asyncio.Future[Any], Callable[..., Any], tuple[Any, ...]]


class CallThread:
    """Calls run in order. Those of one turn of the loop, such as a step's, share one trip."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "mstar-courier")
        self._errands: list[_Errand] = []

    def call(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        loop = asyncio.get_running_loop()
        if not self._errands:
            loop.call_soon(self._set_off, loop)
        self._errands.append((answer := loop.create_future(), function, arguments))
        return answer

    def _set_off(self, loop: asyncio.AbstractEventLoop) -> None:
        errands, self._errands = self._errands, []
        self._thread.submit(_run, loop, errands)


def _run(loop: asyncio.AbstractEventLoop, errands: list[_Errand]) -> None:
    outcomes: list[Any] = []
    for _, function, arguments in errands:
        try:
            outcomes.append(function(*arguments))
        except Exception as error:
            outcomes.append(error)
    loop.call_soon_threadsafe(_answer, errands, outcomes)


def _answer(errands: list[_Errand], outcomes: list[Any]) -> None:
    for (answer, _, _), outcome in zip(errands, outcomes, strict=True):
        if not answer.cancelled():
            (answer.set_exception if isinstance(outcome, Exception) else answer.set_result)(outcome)
