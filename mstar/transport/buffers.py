"""Memory for large arrays that arrive, and the copies into it.

Faulting in fresh pages costs more than the copy. One core moves a few GB/s, and the process's other
work waits meanwhile.
"""

import functools
import os
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np

_SMALLEST_BYTES = 1 << 20
_IDLE_BYTES = 256 << 20
# Waking a thread for less would cost more than it saves.
_LEAST_BYTES = 2 << 20
_MOST_THREADS, _CORES_PER_THREAD = 4, 4


class BufferPool:
    """Lends buffers, and takes each back when the last array over it is dropped."""

    def __init__(self) -> None:
        self._idle: defaultdict[int, list[np.ndarray]] = defaultdict(list)

    def acquire(self, size: int) -> np.ndarray:
        if size < _SMALLEST_BYTES:
            return np.empty(size, np.uint8)
        capacity = 1 << (size - 1).bit_length()
        idle = self._idle[capacity]
        buffer = idle.pop() if idle else np.empty(capacity, np.uint8)
        # Through a memoryview, so that later views keep `lent` alive and not just `buffer`.
        lent = np.frombuffer(buffer.data, np.uint8, size)
        weakref.finalize(lent, self._keep, buffer)
        return lent

    def _keep(self, buffer: np.ndarray) -> None:
        held = sum(capacity * len(idle) for capacity, idle in list(self._idle.items()))
        if held + buffer.nbytes <= _IDLE_BYTES:
            self._idle[buffer.nbytes].append(buffer)


@functools.cache
def _helpers(pid: int) -> ThreadPoolExecutor:
    """Per process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(_MOST_THREADS - 1, "mstar-copy")


def _copy_last(pairs: list[tuple[np.ndarray, np.ndarray]]) -> None:
    """A pool holds a job's arguments past its end, and a mapping with views cannot be closed."""
    np.copyto(*pairs.pop())


def copy_bytes(target: np.ndarray, source: np.ndarray) -> None:
    """Both are flat uint8 arrays of one size."""
    cores = len(os.sched_getaffinity(0))
    count = min(_MOST_THREADS, cores // _CORES_PER_THREAD, len(source) // _LEAST_BYTES)
    if count < 2:
        target[:] = source
        return
    pairs = list(zip(np.array_split(target, count), np.array_split(source, count), strict=True))
    copies = [_helpers(os.getpid()).submit(_copy_last, pairs) for _ in range(count - 1)]
    _copy_last(pairs)
    for copy in copies:
        copy.result()
