"""Copies of megabytes. One core moves a few GB/s, and the process's other work waits meanwhile."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

# Waking a thread for less would cost more than it saves.
_LEAST_BYTES = 2 << 20
_MOST_THREADS, _CORES_PER_THREAD = 4, 4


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
