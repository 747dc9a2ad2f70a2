"""The conductor's queue: which waiting request is admitted next, and when."""

import asyncio
import heapq
import itertools
from collections.abc import Mapping

from mstar.config.schema import EngineConfig
from mstar.engine.run import Run
from mstar.protocol import URGENT_PLACES

# The oldest request is admitted after it has been overtaken this many times.
_MAX_OVERTAKES = 4
# Requests with files that are decoded before their turn.
_DECODED_AHEAD = 16


class AdmissionQueue(dict[int, Run]):
    """The waiting runs by number. They leave by priority, and then in order of arrival.

    Each limit has a few extra places for requests that are more urgent than those that fill it.
    """

    def __init__(self, config: EngineConfig, admitted: Mapping[int, Run]) -> None:
        self._limit, self._admitted = config.max_concurrent_requests, admitted
        self._places = self._limit + config.max_queued_requests
        # It may still list runs that have left.
        self._heap: list[tuple[int, int]] = []
        self._overtakes = 0
        # A small file may decode to hundreds of megabytes, so the queue's tail stays encoded.
        self._decoded = asyncio.Semaphore(self._limit + _DECODED_AHEAD)
        self._urgently_decoded = asyncio.Semaphore(URGENT_PLACES)

    def has_place(self, priority: int, taken: int) -> bool:
        excess = taken - self._places
        return excess < 0 or (excess < URGENT_PLACES and self._outranks_any(priority))

    def decoding_limit(self, priority: int) -> asyncio.Semaphore:
        """What a request holds from the decoding of its files to its end."""
        is_urgent = self._decoded.locked() and self._outranks_any(priority)
        return self._urgently_decoded if is_urgent else self._decoded

    def add(self, run: Run) -> None:
        if len(self._heap) > 2 * len(self):
            self._heap = sorted(entry for entry in self._heap if entry[1] in self)
        self[run.number] = run
        heapq.heappush(self._heap, (run.options.priority, run.number))

    def take(self) -> Run | None:
        """The next run to admit. The workers pause less urgent ones for one beyond the limit."""
        admitted = self._admitted.values()
        if not self or len(admitted) >= self._limit + URGENT_PLACES:
            return None
        while self._heap[0][1] not in self:
            heapq.heappop(self._heap)
        (priority, number), oldest = self._heap[0], next(iter(self))
        is_full = len(admitted) >= self._limit
        if is_full and sum(run.options.priority <= priority for run in admitted) >= self._limit:
            return None
        if self._overtakes >= _MAX_OVERTAKES:
            number = oldest
        self._overtakes = 0 if number == oldest else self._overtakes + 1
        return self.pop(number)

    def _outranks_any(self, priority: int) -> bool:
        runs = itertools.chain(self._admitted.values(), self.values())
        return any(run.options.priority > priority for run in runs)
