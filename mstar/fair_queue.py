"""A multilevel feedback queue for input preparation, so that cheap jobs never wait for costly ones.

Each level has slots of its own, so none starves another. A job starts at the first level, and moves
down at its calls of `charge`, as its cost shows.
"""

import bisect
import contextlib
import threading
import time
from collections import deque
from concurrent.futures import CancelledError, Future
from contextvars import ContextVar

from mstar.errors import Aborted

# The CPU seconds at which a job leaves each level. The last level has no limit.
LEVEL_SECONDS = (0.05, 0.4, 3.0)


class FairQueue:
    """Safe to share between threads."""

    def __init__(self, cores: int) -> None:
        self.lock = threading.RLock()
        self.free = [min(16, cores + 2)] + [min(16, max(1, cores // 2))] * len(LEVEL_SECONDS)
        self.waiting: list[deque[Future[None]]] = [deque() for _ in self.free]


class Job:
    """It may work while `slot` is done. Only its own thread may call `charge`."""

    def __init__(self, queue: FairQueue, level: int = 0) -> None:
        self._queue, self._level = queue, level
        self._charged = 0.0
        self._began: float | None = None
        self._abandoned = False
        self._enter()

    def begin(self) -> None:
        """On the job's thread, once it has its first slot."""
        self._began = time.thread_time()
        _JOB.set(self)

    def charge(self, seconds: float) -> None:
        self._charged += seconds
        used = time.thread_time() - (self._began or 0.0)
        level = bisect.bisect(LEVEL_SECONDS, max(used, self._charged))
        if level > self._level:
            with self._queue.lock:
                if self._abandoned:
                    raise Aborted
                # Costly jobs come in bursts, and a newer job should not wait for all of one.
                self.release(to_newest=True)
                self._level = level
                self._enter()
            try:
                self.slot.result()
            except CancelledError:
                raise Aborted from None

    def abandon(self) -> None:
        """Ends its waiting. A slot that it has stays taken until `release`."""
        with self._queue.lock:
            self._abandoned = True
            if self.slot.cancel():
                with contextlib.suppress(ValueError):
                    self._queue.waiting[self._level].remove(self.slot)

    def release(self, to_newest: bool = False) -> None:
        with self._queue.lock:
            if self.slot.cancelled():
                return
            waiting = self._queue.waiting[self._level]
            while waiting:
                slot = waiting.pop() if to_newest else waiting.popleft()
                if slot.set_running_or_notify_cancel():
                    slot.set_result(None)
                    return
            self._queue.free[self._level] += 1

    def _enter(self) -> None:
        self.slot: Future[None] = Future()
        with self._queue.lock:
            if self._queue.free[self._level]:
                self._queue.free[self._level] -= 1
                self.slot.set_result(None)
            else:
                self._queue.waiting[self._level].append(self.slot)


_JOB: ContextVar[Job | None] = ContextVar("job", default=None)


def charge(seconds: float = 0.0) -> None:
    """Call it before each piece of a long preparation, with no lock held, since it may wait.

    `seconds` estimates the CPU time of what comes next. A job's cost is the sum of these, or the
    time that its thread has used if that is more. Outside a job this does nothing.
    """
    if job := _JOB.get():
        job.charge(seconds)
