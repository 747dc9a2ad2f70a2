"""Shared memory for tensors too large to travel inside a message."""

import bisect
import mmap
import os

import numpy as np

from mstar.transport.buffers import copy_bytes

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


class TransferError(Exception):
    """A block that a peer offered cannot be read."""


class Blocks:
    """First-fit blocks of some memory, each held until a peer has read it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._blocks: list[tuple[int, int]] = []

    @property
    def used_bytes(self) -> int:
        return sum(end - start for start, end in self._blocks)

    def reserve(self, size: int) -> int | None:
        """The offset of a new block, or None when there is no room."""
        start = 0
        for taken_start, taken_end in self._blocks:
            if start + size <= taken_start:
                break
            start = -(-taken_end // _ALIGNMENT) * _ALIGNMENT
        if start + size > self._size:
            return None
        bisect.insort(self._blocks, (start, start + size))
        return start

    def release(self, offset: int) -> None:
        del self._blocks[bisect.bisect_left(self._blocks, (offset, 0))]


class Arena(Blocks):
    """The sending side of one segment of host memory."""

    def __init__(self, memory: mmap.mmap, shrinks: bool = True) -> None:
        super().__init__(len(memory))
        self._memory = memory
        self._shrinks = shrinks
        self._high_water = 0

    def offer(self, data: memoryview) -> int | None:
        """Copy `data` in and return its offset, or None when there is no room."""
        start = self.reserve(data.nbytes)
        if start is not None:
            self._high_water = max(self._high_water, start + data.nbytes)
            block = np.frombuffer(self._memory, np.uint8, data.nbytes, start)
            copy_bytes(block, np.frombuffer(data, np.uint8))
        return start

    def release(self, offset: int) -> None:
        super().release(offset)
        if self._shrinks and not self._blocks and self._high_water > _RESIDENT_BYTES:
            self._memory.madvise(mmap.MADV_REMOVE, _RESIDENT_BYTES)
            self._high_water = _RESIDENT_BYTES
