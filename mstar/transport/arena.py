"""Shared memory for tensors too large to travel inside a message."""

import bisect
import mmap
import os

ARENA_BYTES = 4 << 30
_ALIGNMENT = 4096
# An empty arena keeps this much mapped, so that usual traffic takes no page faults.
_RESIDENT_BYTES = 256 << 20


def create_segment() -> int:
    """A descriptor of sparse anonymous memory.

    It has no name in /dev/shm, so it dies with the last process that holds it and is not bound by
    the size of that mount.
    """
    descriptor = os.memfd_create("mstar-arena")
    os.ftruncate(descriptor, ARENA_BYTES)
    return descriptor


class Arena:
    """The sending side of one segment: first-fit blocks, each held until a peer has read it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._blocks: list[tuple[int, int]] = []
        self._high_water = 0

    @property
    def used_bytes(self) -> int:
        return sum(end - start for start, end in self._blocks)

    def offer(self, data: memoryview) -> int | None:
        """Copy `data` in and return its offset, or None when there is no room."""
        start = 0
        for taken_start, taken_end in self._blocks:
            if start + data.nbytes <= taken_start:
                break
            start = -(-taken_end // _ALIGNMENT) * _ALIGNMENT
        end = start + data.nbytes
        if end > len(self._memory):
            return None
        bisect.insort(self._blocks, (start, end))
        self._high_water = max(self._high_water, end)
        self._memory[start:end] = data
        return start

    def release(self, offset: int) -> None:
        del self._blocks[bisect.bisect_left(self._blocks, (offset, 0))]
        if not self._blocks and self._high_water > _RESIDENT_BYTES:
            self._memory.madvise(mmap.MADV_REMOVE, _RESIDENT_BYTES)
            self._high_water = _RESIDENT_BYTES
