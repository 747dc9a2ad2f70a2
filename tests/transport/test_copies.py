import mmap

import numpy as np
import pytest

from mstar.transport import buffers
from mstar.transport.arena import Arena


@pytest.mark.parametrize("size", [5, (4 << 20) + 1, (13 << 20) + 7])
def test_a_copy_shared_among_threads_is_whole_and_lets_go_of_the_arena(monkeypatch, size):
    monkeypatch.setattr(buffers.os, "sched_getaffinity", lambda _: range(16))
    data = np.random.default_rng(0).bytes(size)
    for _ in range(20):
        # Closing fails while any thread still holds a view.
        with mmap.mmap(-1, size + 1) as memory:
            assert Arena(memory).offer(memoryview(data)) == 0
            assert memory[:] == data + b"\0"
