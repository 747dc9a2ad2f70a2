"""The threads that decode and tokenize input, so that the event loop never does."""

import asyncio
import contextlib
import contextvars
import logging
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from mstar.errors import RequestError
from mstar.fair_queue import FairQueue, Job
from mstar.media.allowance import ALLOWANCE, Allowance

log = logging.getLogger(__name__)

T = TypeVar("T")

# A job keeps its thread while it waits for a lower level. The queue limits how many of them work.
_MAX_THREADS = 2**16
# A video that waits also keeps its decoder's frames, so few are begun at a time.
_MIN_SLOW_THREADS = 8


class InputProcessor:
    """`health` gives the reason why the engine cannot serve, if there is one."""

    def __init__(self, timeout: float, health: Callable[[], str | None]) -> None:
        self.timeout = timeout
        self.timeout_reason = f"the request timed out after {timeout:g} s"
        self._health = health
        cores = len(os.sched_getaffinity(0))
        self._queue = FairQueue(cores)
        self._pool = ThreadPoolExecutor(_MAX_THREADS, "mstar-prepare")
        self._slow_threads = asyncio.Semaphore(min(32, max(_MIN_SLOW_THREADS, cores)))

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    async def run(self, function: Callable[..., T], *arguments: Any, slow: bool = False) -> T:
        """Raises `RequestError`, whatever went wrong. `slow` work skips the queue's first level."""
        with self.as_request_errors():
            async with (
                asyncio.timeout(self.timeout),
                self._slow_threads if slow else contextlib.nullcontext(),
            ):
                result = await self._run(Job(self._queue, int(slow)), function, arguments)
        if reason := self._health():
            raise RequestError(reason, 503)
        return result

    async def _run(self, job: Job, function: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        allowance, future = Allowance(), None

        def work() -> T:
            ALLOWANCE.set(allowance)
            job.begin()
            return function(*arguments)

        try:
            if not job.slot.done():
                await asyncio.wrap_future(job.slot)
            if reason := self._health():
                raise RequestError(reason, 503)
            future = self._pool.submit(contextvars.Context().run, work)
            future.add_done_callback(lambda _: job.release())
            return await asyncio.wrap_future(future)
        finally:
            allowance.abandoned = True
            job.abandon()
            if future is None:
                job.release()

    @contextlib.contextmanager
    def as_request_errors(self) -> Iterator[None]:
        """Also for work that is too quick to be worth a thread."""
        try:
            yield
        except RequestError:
            raise
        except TimeoutError:
            raise RequestError(self.timeout_reason, 504) from None
        except Exception as error:
            log.exception("Preparing a request failed")
            raise RequestError(f"preparing the input failed: {error!r}") from error
