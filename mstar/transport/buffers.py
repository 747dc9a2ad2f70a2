"""Memory for arrays that arrive. Faulting in fresh pages costs more than the copy into them."""

import weakref
from collections import defaultdict

import numpy as np

_SMALLEST_BYTES = 1 << 20
_IDLE_BYTES = 256 << 20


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
