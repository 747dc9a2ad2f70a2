"""Notices a worker that is alive but no longer serves."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from mstar.config.schema import EngineConfig
from mstar.processes import session_of

_BEAT_SECONDS = 1.0
# A blocked worker's background threads stay well below this share of a core.
_WORKING_SHARE = 0.05
_RUNNING, _STOPPED = ("R", "D"), ("T", "t")


@dataclass
class _PendingPing:
    seconds: float = 0.0
    idle_seconds: float = 0.0
    cpu_seconds: float = 0.0


class Heartbeat:
    """A worker answers a ping between two steps, so steps pay nothing for it.

    One that is late may be in a long step, compiling a kernel, or waiting for a peer that is. It
    is frozen only when no such work goes on. Time is counted in beats, so that a pause of this
    process, or of the whole machine, is not held against the workers.
    """

    def __init__(
        self,
        config: EngineConfig,
        pids: Mapping[int, int],
        ping: Callable[[int], None],
        on_failure: Callable[[int, str], None],
    ) -> None:
        self._idle_limit, self._limit = config.heartbeat_timeout_s, config.step_timeout_s
        self._period = min(_BEAT_SECONDS, self._idle_limit / 4, self._limit / 4)
        self._pids, self._ping, self._on_failure = dict(pids), ping, on_failure
        self._pending: dict[int, _PendingPing] = {}
        self._beating = asyncio.create_task(self._beat())

    def on_pong(self, rank: int) -> None:
        self._pending.pop(rank, None)

    def watch(self, rank: int, pid: int) -> None:
        self._pids[rank] = pid

    def forget(self, rank: int) -> None:
        self._pids.pop(rank, None)
        self._pending.pop(rank, None)

    def stop(self) -> None:
        self._beating.cancel()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(self._period)
            if self._pending and (failure := await self._check_pending()):
                self._on_failure(*failure)
                continue
            for rank in self._pids.keys() - self._pending.keys():
                self._pending[rank] = _PendingPing()
                self._ping(rank)

    async def _check_pending(self) -> tuple[int, str] | None:
        stopped, working = set(), False
        for rank, pid, pending in [(r, self._pids[r], p) for r, p in self._pending.items()]:
            processes = await asyncio.to_thread(list, session_of(pid))
            cpu_seconds = sum(process.cpu_seconds for process in processes)
            used, pending.cpu_seconds = cpu_seconds - pending.cpu_seconds, cpu_seconds
            if any(process.pid == pid and process.state in _STOPPED for process in processes):
                stopped.add(rank)
            else:
                working |= used > _WORKING_SHARE * self._period
                working |= any(process.state in _RUNNING for process in processes)
        # Those that are stopped come first, since the others may only be waiting for them.
        for rank in sorted(self._pending, key=lambda rank: rank not in stopped):
            pending = self._pending[rank]
            pending.seconds += self._period
            is_excused = working and rank not in stopped
            pending.idle_seconds = 0 if is_excused else pending.idle_seconds + self._period
            if pending.idle_seconds >= self._idle_limit:
                return rank, (
                    f"worker {rank} is frozen: it has neither answered nor computed "
                    f"for {self._idle_limit:g} s (heartbeat_timeout_s)"
                )
            if pending.seconds >= self._limit:
                return rank, (
                    f"worker {rank} is stuck in a step of over {self._limit:g} s (step_timeout_s)"
                )
        return None
